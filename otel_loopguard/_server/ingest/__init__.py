"""Judges spans that come over the network, each once: late, twice, and children before their parents.

    SpanIngester -> PartPlayer -> the tracker -> SpanRecorder -> the guard

All that a verdict depends on is in the trace's tree, so any replica can take the next export.
"""
