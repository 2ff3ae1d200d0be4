"""Where loop trees are kept: in memory, and in Redis."""
