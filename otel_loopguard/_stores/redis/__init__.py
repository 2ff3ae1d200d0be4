"""Loops shared between processes through Redis or Valkey.

Each trace, and each `loopguard.id`, has a log in the server. Every process turns the same log into the same facts, and
gives them to a `LoopTree`, so all agree.

    local tree -> events -> recorder -> entries -> syncer -> Redis
    Redis -> syncer -> log -> facts -> logged tree -> follower -> local tree

Span hooks only append to a queue. Everything else is done under one lock, which no hook waits for. Quotas are counters,
not logs, and share only the syncer.
"""
