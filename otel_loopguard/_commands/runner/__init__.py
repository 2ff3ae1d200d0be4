"""Loops around any agent command, defined in a loop.toml. A client of the public API."""
