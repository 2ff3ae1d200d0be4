"""Loops shared between processes through Redis or Valkey.

    events -> recorder -> entries -> syncer -> store (Redis) -> ledger -> fold -> mirror -> local loops
                                                                               \\-> view -> answers

Each trace, and each `loopguard.id`, has a log. Every process folds the same log through the same engine, so all agree.
Where both are needed, a registry's lock is taken before the syncer's.
"""
