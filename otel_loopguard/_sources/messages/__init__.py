"""Reads the messages of a conversation, in each API's shape."""
