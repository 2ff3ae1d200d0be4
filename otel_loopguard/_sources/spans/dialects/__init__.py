"""One reader for each way of describing model and tool calls."""
