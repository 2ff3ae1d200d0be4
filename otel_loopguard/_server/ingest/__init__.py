"""Judges spans that come over the network: late, twice, and children before their parents.

    SpanIngester -> TraceGroup -> replay's ordering and player -> EventDeduplicator -> journal, dashboard, Redis

A span that comes in order is played at once. One that changes what came before, as a sub-agent's own span does, takes
its group back to a checkpoint before the change, and the spans since then are played again.
"""
