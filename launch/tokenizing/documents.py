"""Reads text and JSON Lines files as a stream of documents."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from . import InputError
from .conversation import Conversation, excerpt, parse_conversation

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")

# The tokenizer needs about a hundred bytes for each character, so long documents go in pieces.
PIECE_CHARACTERS = 1 << 16
CONTEXT_CHARACTERS = 16
# Where a token starts anyway: at the space between two words, or at a word that opens a line.
TOKEN_BOUNDARY = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\w)")
SURROGATE = re.compile("[\ud800-\udfff]")
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that did not decode


@dataclass(frozen=True)
class Piece:
    """Part of a document, with the characters just before it."""

    context: str
    text: str
    ends_document: bool


class DocumentReader:
    """Streams the documents of files as pieces, leaving out blank documents."""

    def __init__(self, file_format: str, json_key: str | None, progress: tqdm) -> None:
        self.file_format, self.json_key, self.progress = file_format, json_key, progress
        self.blank_documents = 0
        self.first_place: dict[str, str] = {}  # of each kind of document

    def read(self, path: Path) -> Iterator[Piece | Conversation]:
        is_json = self.file_format == "jsonl" or (
            self.file_format == "auto" and path.suffix.lower() in JSON_LINES_SUFFIXES
        )
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            if not is_json:
                self._expect("text", str(path))
                yield from self._cut(self._checked(path, read_blocks(file)))
                return
            for number, line in enumerate(self._checked(path, file), 1):
                if line.strip():
                    yield from self._read_record(line, f"{path}:{number}")

    def _read_record(self, line: str, place: str) -> Iterable[Piece | Conversation]:
        document = parse_record(line, self.json_key, place)
        self._expect("text" if isinstance(document, str) else "a conversation", place)
        return self._cut([document]) if isinstance(document, str) else [document]

    def _expect(self, kind: str, place: str) -> None:
        self.first_place.setdefault(kind, place)
        if len(self.first_place) > 1:
            both = ", but ".join(f"{at} is {what}" for what, at in self.first_place.items())
            raise InputError(f"{both}; tokenise each kind by itself, and blend them in --data-path")

    def _checked(self, path: Path, blocks: Iterable[str]) -> Iterator[str]:
        line = 1
        for block in blocks:
            if bad := NOT_TEXT.search(block):
                line += block.count("\n", 0, bad.start())
                raise InputError(
                    f"{path}:{line}: byte 0x{ord(bad[0]) & 0xFF:02x} is not UTF-8 text; "
                    "save the file as UTF-8, uncompressed"
                )
            line += block.count("\n")
            self.progress.update(len(block.encode()))
            yield block

    def _cut(self, blocks: Iterable[str]) -> Iterator[Piece]:
        context, text = "", ""
        for block in blocks:
            searched, start = len(text) - 1, 0
            text += block
            while cut := TOKEN_BOUNDARY.search(text, max(start + PIECE_CHARACTERS, searched)):
                piece = text[start : cut.start()]
                yield Piece(context, piece, ends_document=False)
                context, start = piece[-CONTEXT_CHARACTERS:], cut.start()
            text = text[start:]
        if text.strip():
            yield Piece(context, text, ends_document=True)
        else:
            self.blank_documents += 1


def read_blocks(file: TextIO) -> Iterator[str]:
    while block := file.read(PIECE_CHARACTERS):
        yield block


def parse_record(line: str, key: str | None, place: str) -> str | Conversation:
    if line.lstrip().startswith("["):
        raise InputError(
            f"{place}: each line must be a JSON object, and this is an array; "
            "jq -c '.[]' turns an array of records into JSON Lines"
        )
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{place}: not JSON at column {error.pos + 1} ({error.msg}); each line must be one "
            f"whole JSON object, and this starts {line.strip()[:20]!r}"
        ) from None
    if not isinstance(record, dict):
        raise InputError(f'{place}: each line must be a JSON object, like {{"text": "..."}}')
    key = key or ("text" if record.get("messages") is None else "messages")
    if key not in record:
        raise InputError(f"{place}: no key {key!r} among {list(record)}; name one with --json-key")
    value = record[key]
    if isinstance(value, list):
        refuse_surrogates(json.dumps(record, ensure_ascii=False), key, place)
        return parse_conversation(value, record.get("tools"), place)
    if key == "messages":
        raise InputError(f"{place}: 'messages' must be a list, not {excerpt(value)}")
    if not isinstance(value, str):
        raise InputError(f"{place}: {key!r} must be a string, not {excerpt(value)}")
    refuse_surrogates(value, key, place)
    return value


def refuse_surrogates(text: str, key: str, place: str) -> None:
    if half := SURROGATE.search(text):
        raise InputError(f"{place}: {key!r} holds {half[0]!a}, which is half of a character")
