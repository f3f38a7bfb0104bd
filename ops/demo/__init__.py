"""The demo on a simulated city."""
