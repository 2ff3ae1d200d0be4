"""Recorded spans: reading them, and finding what the guard would have done with them."""
