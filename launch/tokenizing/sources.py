"""Finds the input files, decompresses them, and tells their formats."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow

from .errors import InputError, one_line
from .json_files import read_json
from .pieces import Cutter, Piece
from .rows import Row, describe_bad_byte
from .tables import looks_like_csv, read_csv, read_parquet

STANDARD_INPUT = Path("-")
HEAD_BYTES = 1 << 16
FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet")
DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    # pzstd starts its files with a frame that readers skip.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: pyarrow.CompressedInputStream(
        file, "zstd"
    ),
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
}
SUFFIX = re.compile(r"\.(\w+?)(\.(gz|gzip|zst|zstd|bz2|xz))?$")
STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"|\{\'\w+\': ')


def list_files(paths: list[Path]) -> list[Path]:
    return [file for path in paths for file in (_files_in(path) if _is_folder(path) else [path])]


def _is_folder(path: Path) -> bool:
    return path != STANDARD_INPUT and path.is_dir()


def _files_in(folder: Path) -> list[Path]:
    files = list_files(sorted(path for path in folder.iterdir() if path.name[0] != "."))
    card = folder / "README.md"
    if card in files and any(file.suffix.lower() not in (".md", ".txt") for file in files):
        files.remove(card)  # it describes the data set
    return files


def total_size(files: list[Path]) -> int | None:
    """In bytes; None with a pipe among them."""
    sizes = [file.stat().st_size for file in files if file != STANDARD_INPUT]
    return sum(sizes) if len(sizes) == len(files) and all(map(Path.is_file, files)) else None


class Peeked(io.RawIOBase):
    """A stream whose start can be looked at, even if it is a pipe."""

    def __init__(self, stream: IO[bytes], on_read: Callable[[int], object] = int) -> None:
        self.stream, self.on_read = stream, on_read
        self.head = stream.read(HEAD_BYTES)
        self.unread = io.BytesIO(self.head)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:  # noqa: ANN401
        data = self.unread.read(len(buffer)) or self.stream.read(len(buffer))
        buffer[: len(data)] = data
        self.on_read(len(data))
        return len(data)


def _looks_like_json(head: str) -> bool:
    """Also with a first line that is damaged, or is a comment."""
    lines = head.strip().split("\n", 5)[:5]
    records = sum(bool(STARTS_AS_JSON.match(line)) for line in lines)
    return bool(STARTS_AS_JSON.match(head)) or 2 * records > len(lines)


def as_text(stream: IO[bytes]) -> io.TextIOWrapper:
    """Bytes that are not UTF-8 stay in it, so that they can be reported with their line."""
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


class Reader:
    """Streams records, and the pieces of text files."""

    def __init__(
        self, chosen_format: str, key: str | None, cutter: Cutter, on_read: Callable[[int], object]
    ) -> None:
        self.chosen_format, self.key = chosen_format, key
        self.cutter, self.on_read = cutter, on_read

    def read(self, path: Path) -> Iterator[Row]:
        name = "standard input" if path == STANDARD_INPUT else str(path)
        with _opened(path) as file:
            try:
                yield from self._read_open(file, name)
            except (OSError, EOFError, zlib.error, lzma.LZMAError, pyarrow.ArrowException) as error:
                raise InputError(
                    f"{name} cannot be read ({one_line(error)}); if it is damaged or cut short, "
                    "fetch it again"
                ) from None

    def _read_open(self, file: IO[bytes], name: str) -> Iterator[Row]:
        source = raw = Peeked(file, self.on_read)
        for magic, decompress in DECOMPRESSORS.items():
            if re.match(magic, raw.head):
                source = Peeked(decompress(io.BufferedReader(raw)))
        stream = io.BufferedReader(source, HEAD_BYTES)
        head = as_text(io.BytesIO(source.head)).read()
        file_format = self._format_of(name, head)
        if file_format == "parquet":
            if source is raw and file.seekable():
                yield from read_parquet(file, name)
                self.on_read(os.fstat(file.fileno()).st_size)
            else:
                yield from read_parquet(stream, name)
        elif "\0" in head[:4] or head.startswith(("\udcff\udcfe", "PK\3\4")):
            raise InputError(f"{name}:1: {describe_bad_byte(head)}")  # not just one bad record
        elif file_format in ("csv", "tsv"):
            yield from read_csv(as_text(stream), name, head, self.key)
        elif file_format == "text":
            for piece in self._read_text(as_text(stream), name):
                yield Row(name, piece, len(piece.text))
        else:
            yield from read_json(as_text(stream), name, head)

    def _format_of(self, name: str, head: str) -> str:
        if self.chosen_format != "auto":
            return self.chosen_format
        if head.startswith("PAR1\x15"):
            return "parquet"
        suffix = match[1] if (match := SUFFIX.search(name.lower())) else ""
        if suffix in FORMATS[1:]:
            return suffix
        if suffix == "ndjson" or _looks_like_json(head):
            return "json"
        return "csv" if looks_like_csv(head, self.key) else "text"

    def _read_text(self, file: IO[str], name: str) -> Iterator[Piece]:
        def blocks() -> Iterator[str]:
            line = 1
            while block := file.read(HEAD_BYTES):
                if describe_bad_byte(block):
                    for number, text in enumerate(block.split("\n"), line):
                        if cause := describe_bad_byte(text):
                            raise InputError(f"{name}:{number}: {cause}")
                line += block.count("\n")
                yield block

        return self.cutter.cut(blocks())


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    if path == STANDARD_INPUT:
        yield sys.stdin.buffer
    else:
        with path.open("rb") as file:
            yield file
