"""Puts questions to the judge, off the span hooks."""
