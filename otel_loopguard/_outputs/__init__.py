"""Publishes events: spans, metrics and the journal."""
