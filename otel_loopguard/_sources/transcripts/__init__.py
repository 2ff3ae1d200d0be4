"""The transcripts of coding agents. The readers import no OpenTelemetry, because a hook loads them on every call."""

MAX_STEPS = 2000
"""For a turn, unless a policy says otherwise. A coding agent may work alone for hours."""
