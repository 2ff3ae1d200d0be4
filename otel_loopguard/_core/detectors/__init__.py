"""The built-in detectors, one a file."""
