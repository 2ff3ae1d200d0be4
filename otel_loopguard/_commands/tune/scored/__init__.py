"""Learns the patience and the iteration limit of loops that have an error signal or a score."""
