"""The transcripts of coding agents. The readers import no OpenTelemetry, because a hook loads them on every call."""
