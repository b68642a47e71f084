"""What the readers of all formats hand to the workers."""

import re
from typing import NamedTuple

NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that did not decode


class JsonLine(NamedTuple):
    """Left to a worker to parse."""

    text: str


class Row(NamedTuple):
    place: str  # the file, with the line or row
    value: object  # a record, a JsonLine, a Piece of a text file, or a RecordError
    size: int  # roughly, in characters


def describe_bad_byte(text: str) -> str | None:
    if bad := NOT_TEXT.search(text):
        return f"byte 0x{ord(bad[0]) & 0xFF:02x} is not UTF-8 text; save the file as UTF-8"
    return None
