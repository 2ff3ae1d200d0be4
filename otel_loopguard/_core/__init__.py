"""Judges loops: the policy, the detectors, the trend and the limits. No OpenTelemetry, clock or I/O."""
