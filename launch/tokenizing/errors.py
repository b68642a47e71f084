"""Mistakes in the input, and how users' text is quoted in messages."""

import json
import re

CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class InputError(Exception):
    """A mistake of the user's, reported without a traceback."""


class RecordError(Exception):
    """A mistake that spoils one record only. Whoever catches it knows the record's place."""


def excerpt(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else text[:57] + "..."


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def printable(text: str) -> str:
    """With escapes for the characters that a terminal would act on."""
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
