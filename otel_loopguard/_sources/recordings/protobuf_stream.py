"""A file of OTLP protobuf, a message at a time."""

import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

from .errors import MAX_PART_BYTES, RecordingError, check_part_size
from .otlp_protobuf import spans_from_protobuf
from .span import RecordedSpan

_RESOURCE_SPANS_TAG = b"\x0a"
_NEVER_IN_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_BYTES_LOOKED_AT = 4096
_MAX_VARINT_BYTES = 5


def is_protobuf(head: bytes) -> bool:
    # The first tag is also a line feed, with which text can start, in UTF-16 too.
    starts_with_tag = head.startswith(_RESOURCE_SPANS_TAG) and head[1:2] != b"\0"
    return _is_length_prefixed(head) or (starts_with_tag and bool(_NEVER_IN_TEXT.search(head, 0, _BYTES_LOOKED_AT)))


def iterate_protobuf_file(stream: BinaryIO, head: bytes, warn: Callable[[str], None]) -> Iterator[RecordedSpan]:
    """One request, several end to end, or the Collector's form, where each comes after four bytes of length."""
    is_prefixed, position = _is_length_prefixed(head), 0
    while header := (stream.read(4) if is_prefixed else _field_header(stream)):
        where = f"byte {position}"
        length = int.from_bytes(header.ljust(4, b"\1"), "big") if is_prefixed else _field_length(header)
        body = stream.read(min(length, MAX_PART_BYTES + 1) if length is not None else MAX_PART_BYTES + 1)
        check_part_size(len(body), where)
        if length is not None and len(body) < length:
            if not (is_prefixed and position):
                raise RecordingError(f"{where}: the protobuf message is cut short by {length - len(body):,} bytes")
            warn(f"{where}: the last message is cut short, and was skipped")
            return
        try:
            yield from spans_from_protobuf(body if is_prefixed else header + body)
        except RecordingError as error:
            raise error.at(where) from None
        position += len(header) + len(body)


def _is_length_prefixed(head: bytes) -> bool:
    """Four bytes of length and then the first tag, perhaps after a request that is empty."""
    head = head[:9].removeprefix(bytes(4))
    return head[4:5] == _RESOURCE_SPANS_TAG and head[0] < 0x09


def _field_header(stream: BinaryIO) -> bytes:
    """A tag, and the varint after it."""
    header = stream.read(2)
    while header[-1:] >= b"\x80" and len(header) <= _MAX_VARINT_BYTES and (more := stream.read(1)):
        header += more
    return header


def _field_length(header: bytes) -> int | None:
    """None for anything but `resource_spans`. That is left to the parser, with all that follows."""
    if not header.startswith(_RESOURCE_SPANS_TAG):
        return None
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(header[1:]))
