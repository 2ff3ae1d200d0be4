"""The one place where the bytes of a user's file become text."""

import codecs
import json


def decoder_for(head: bytes, errors: str = "strict") -> codecs.IncrementalDecoder:
    """For a file that starts with `head`: UTF-8, or UTF-16 as Windows tools save it. It drops the byte order mark."""
    return codecs.getincrementaldecoder(json.detect_encoding(head))(errors)


def decode(data: bytes, errors: str = "strict") -> str:
    return decoder_for(data, errors).decode(data, final=True)
