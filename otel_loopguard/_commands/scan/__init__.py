"""`loopguard scan`: the loops in coding agents' transcripts."""
