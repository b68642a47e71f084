"""Reads JSON Lines, and JSON arrays of any size."""

import json
import re
from collections.abc import Iterator
from typing import IO

from .errors import InputError, RecordError
from .rows import JsonLine, Row, describe_bad_byte

BLOCK_CHARACTERS = 1 << 20
TOO_DEEP = "its JSON is nested too deeply; flatten it, or remove the record"
SPACE = re.compile(r"[ \t\n]*")
# An array, or an object whose first line leaves it open and whose second starts no other.
SPANS_LINES = re.compile(r'\s*(\[|\{(.*[,:{\[])?[ \t]*\n\s*["}\]]|\{(.*[,:{\[])?\n[ \t]+\S)')


def read_json(file: IO[str], name: str, head: str) -> Iterator[Row]:
    if SPANS_LINES.match(head):
        yield from ValueStream(file, name).records()
        return
    for number, line in enumerate(file, 1):
        if not line.isspace():
            yield Row(f"{name}:{number}", JsonLine(line), len(line))


def parse_line(line: str) -> object:
    if cause := describe_bad_byte(line):
        raise RecordError(cause)
    try:
        return json.loads(line.removeprefix("\ufeff"))  # files joined by cat keep their marks
    except json.JSONDecodeError as error:
        raise RecordError(
            f"not JSON at column {error.pos + 1} ({error.msg}); each line must be one whole JSON "
            f"object, and this starts {line.strip()[:20]!r}. For plain text, pass --format text"
        ) from None
    except ValueError as error:
        raise RecordError(f"not JSON ({error})") from None


def parse_field(value: object, key: str) -> object:
    """Tables and some APIs keep lists and objects as JSON in a string."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise RecordError(
            f"{key!r} must be JSON, and is the text {value[:30]!r} ({error})"
        ) from None


class ValueStream:
    """Records that take several lines, or share one. Only one is in memory at a time."""

    def __init__(self, file: IO[str], name: str) -> None:
        self.file, self.name = file, name
        self.text, self.at, self.line = "", 0, 1
        self.decoder = json.JSONDecoder()

    def records(self) -> Iterator[Row]:
        count = 0
        while first := self._peek():
            if first != "[":
                count += 1
                yield self._record(count)
                continue
            self._advance(self.at + 1)
            more = self._peek() != "]"
            while more:
                count += 1
                yield self._record(count)
                if more := self._peek() == ",":
                    self._advance(self.at + 1)
            if self._peek() != "]":
                raise self._broken(self.at, f"expecting ',' or ']' after record {count}")
            self._advance(self.at + 1)

    def _record(self, count: int) -> Row:
        self._peek()
        while True:
            place = f"{self.name}:{self.line} (record {count})"
            try:
                _, end = self.decoder.raw_decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (cut_short and self._read_more()):
                    raise self._broken(error.pos, error.msg) from None
            except ValueError as error:
                raise self._broken(self.at, str(error)) from None
            except RecursionError:
                raise InputError(f"{place}: {TOO_DEEP}") from None
        # As text it crosses to a worker faster, and however deep it is.
        row = Row(place, JsonLine(self.text[self.at : end]), end - self.at)
        self._advance(end)
        return row

    def _peek(self) -> str:
        """The next character that is not white space, or none at the end."""
        while True:
            space = SPACE.match(self.text, self.at)
            self._advance(space.end() if space else self.at)
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        block = self.file.read(max(BLOCK_CHARACTERS, len(self.text) - self.at))
        if block:
            self.text, self.at = self.text[self.at :] + block, 0
        return bool(block)

    def _broken(self, at: int, cause: str) -> InputError:
        self._advance(at)
        found = repr(self.text[at : at + 20]) if at < len(self.text) else "the end of the file"
        return InputError(
            f"{self.name}:{self.line}: not JSON at {found} ({cause}); correct it, or for plain "
            "text pass --format text"
        )
