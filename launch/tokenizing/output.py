"""Writes a Megatron data set, with its record and its loss mask, whole or not at all."""

import json
import os
import struct
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

from . import InputError

RECORD_VERSION = 1
SUFFIXES = (".bin", ".mask", ".meta.json", ".idx")  # the index, which completes a set, comes last


class MegatronWriter:
    """Writes tokens as they come, a sequence for each document, and the index at the end."""

    def __init__(self, files: dict[str, BinaryIO], vocabulary_size: int) -> None:
        self.files, self.vocabulary_size = files, vocabulary_size
        self.type_code, self.dtype = ("H", 8) if vocabulary_size < 65500 else ("i", 4)
        self.lengths = array("i")
        self.open_length = 0
        self.learned_tokens = 0  # of conversations

    def add(self, tokens: list[int], ends_document: bool) -> None:
        self.files[".bin"].write(array(self.type_code, tokens))
        self.open_length += len(tokens)
        if self.open_length >= 2**31:
            raise InputError("a document has 2^31 tokens or more; split its file into several")
        if ends_document:
            self.lengths.append(self.open_length)
            self.open_length = 0

    def add_conversation(self, tokens: list[int], mask: bytes) -> None:
        self.add(tokens, ends_document=True)
        self.files[".mask"].write(mask)
        self.learned_tokens += mask.count(1)

    def finish(self, model: str, vocabulary_hash: str) -> None:
        count, token_bytes = len(self.lengths), array(self.type_code).itemsize
        starts = accumulate((length * token_bytes for length in self.lengths[:-1]), initial=0)
        index = self.files[".idx"]
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, self.dtype, count, count + 1))
        index.write(self.lengths)
        index.write(array("q", starts))
        index.write(array("q", range(count + 1)))
        record = {
            "format_version": RECORD_VERSION,
            "model": os.fsencode(model).decode(errors="replace"),
            "vocabulary_size": self.vocabulary_size,
            "vocabulary_hash": vocabulary_hash,
            "tokens": sum(self.lengths),
            "documents": count,
            "chat": self.learned_tokens > 0,
        }
        self.files[".meta.json"].write(json.dumps(record, indent=2).encode() + b"\n")


def refuse_to_overwrite(outputs: list[Path], inputs: list[Path], overwrite: bool) -> None:
    for path in filter(Path.exists, outputs):
        if any(path.samefile(source) for source in inputs):
            raise InputError(f"{path} is also an input; choose another --output")
        if not overwrite:
            raise InputError(f"{path} exists; choose another --output, or pass --overwrite")


@contextmanager
def drafted(prefix: str, inputs: list[Path], overwrite: bool) -> Iterator[dict[str, BinaryIO]]:
    """Open files by suffix. If all goes well, those that were written to get their names."""
    if not prefix or prefix.endswith("/"):
        raise InputError(f"--output needs a file name too, such as {prefix}corpus")
    outputs = [Path(prefix + suffix) for suffix in SUFFIXES]
    drafts = [Path(f"{path}.{os.getpid()}.tmp") for path in outputs]
    refuse_to_overwrite(outputs, inputs, overwrite)
    outputs[0].parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        files: dict[str, BinaryIO] = {}
        for suffix, draft in zip(SUFFIXES, drafts, strict=True):
            stack.callback(draft.unlink, missing_ok=True)
            files[suffix] = stack.enter_context(draft.open("wb"))
        yield files
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
        refuse_to_overwrite(outputs, inputs, overwrite)  # another run may have finished meanwhile
        for path in reversed(outputs):  # an index is never beside another run's tokens
            path.unlink(missing_ok=True)
        for draft, path in zip(drafts, outputs, strict=True):
            if draft.stat().st_size:
                draft.replace(path)
