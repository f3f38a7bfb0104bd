"""Live accuracy, drift detection and the replay report."""
