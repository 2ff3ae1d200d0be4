"""Parses recorded spans, and puts them in order."""
