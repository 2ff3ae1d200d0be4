"""Turns what happened into facts."""
