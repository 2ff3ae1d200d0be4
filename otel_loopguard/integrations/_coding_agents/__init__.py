"""Guards a coding agent through its hook events."""
