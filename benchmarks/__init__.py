"""Scripts that measure speed and accuracy, each beside its peer in one run."""
