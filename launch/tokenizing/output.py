"""Writes a Megatron data set with its mask, record and tokenizer, whole or not at all."""

import json
import os
import signal
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import xxhash

from .encoder import Encoded
from .errors import InputError

RECORD_VERSION = 1
RECORD_BYTES = 4 << 20  # what training reads
# The index, which completes a set, comes last.
SUFFIXES = (".bin", ".mask", ".meta.json", ".tokenizer", ".idx")
INDEX_HEADER = struct.Struct("<9sQBQQ")
INDEX_BLOCK = 1 << 18  # documents
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class MegatronWriter:
    """Writes tokens and lengths as they come, a sequence for each document."""

    def __init__(self, drafts: dict[str, Path], vocabulary_size: int, stack: ExitStack) -> None:
        self.drafts = drafts
        suffixes = (".bin", ".idx", ".mask")
        self.files = {
            suffix: stack.enter_context(drafts[suffix].open("w+b")) for suffix in suffixes
        }
        self.hashes = {suffix: xxhash.xxh3_64() for suffix in suffixes}
        self.files[".idx"].seek(INDEX_HEADER.size)
        self.dtype, self.dtype_code = ("<u2", 8) if vocabulary_size < 65500 else ("<i4", 4)
        self.tokens = self.learned_tokens = self.documents = self.longest = 0
        self.last_end = 0

    def add(self, batch: Encoded) -> None:
        ends = np.array([self.last_end - self.tokens, *batch.ends], np.int64)
        lengths = np.diff(ends)
        self.longest = int(lengths.max(initial=self.longest))
        if self.longest >= 2**31:
            raise InputError("a document has 2^31 tokens or more; split its file into several")
        self._write(".bin", np.frombuffer(batch.tokens, np.intc).astype(self.dtype).tobytes())
        self._write(".idx", lengths.astype("<i4").tobytes())
        self._write(".mask", bytes(batch.mask))
        self.last_end = self.tokens + int(ends[-1])
        self.tokens += len(batch.tokens)
        self.learned_tokens += batch.mask.count(1)
        self.documents += len(lengths)

    def _write(self, suffix: str, data: bytes) -> None:
        self.files[suffix].write(data)
        self.hashes[suffix].update(data)

    def finish(self, details: dict[str, object]) -> None:
        self._finish_index()
        digests = b"".join(part.digest() for part in self.hashes.values())
        record = {
            "format_version": RECORD_VERSION,
            "tokens": self.tokens,
            "documents": self.documents,
            "chat": self.learned_tokens > 0,
            "content_hash": xxhash.xxh3_64_hexdigest(digests),
            **details,
        }
        text = json.dumps(record, indent=2) + "\n"
        if len(text) > RECORD_BYTES:
            raise InputError("the chat template takes more than 4 MiB; give a shorter one")
        self.drafts[".meta.json"].write_text(text)

    def _finish_index(self) -> None:
        index, count, start = self.files[".idx"], self.documents, 0
        index.flush()
        for first in range(0, count, INDEX_BLOCK):
            size = 4 * min(INDEX_BLOCK, count - first)
            lengths = np.frombuffer(
                os.pread(index.fileno(), size, INDEX_HEADER.size + 4 * first), "<i4"
            )
            sizes = lengths.astype("<i8") * np.dtype(self.dtype).itemsize
            index.write((start + sizes.cumsum() - sizes).tobytes())
            start += int(sizes.sum())
        for first in range(0, count + 1, INDEX_BLOCK):
            index.write(
                np.arange(first, min(first + INDEX_BLOCK, count + 1), dtype="<i8").tobytes()
            )
        index.seek(0)
        index.write(INDEX_HEADER.pack(b"MMIDIDX", 1, self.dtype_code, count, count + 1))


def _refuse_to_overwrite(outputs: list[Path], inputs: list[Path], overwrite: bool) -> None:
    for path in filter(Path.exists, outputs):
        for source in filter(Path.exists, inputs):
            if path.samefile(source) or path.resolve() in source.resolve().parents:
                raise InputError(f"{path} is also an input; choose another --output")
        if not overwrite:
            raise InputError(f"{path} exists; choose another --output, or pass --overwrite")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def drafted(prefix: str, inputs: list[Path], overwrite: bool) -> Iterator[dict[str, Path]]:
    """Paths by suffix. If all goes well, those that are not empty get their names."""
    if os.path.basename(prefix) in ("", ".", ".."):  # noqa: PTH119 - Path drops a last slash
        raise InputError(f"--output needs a file name too, such as {Path(prefix, 'corpus')}")
    outputs = [Path(prefix + suffix) for suffix in SUFFIXES]
    _refuse_to_overwrite(outputs, inputs, overwrite)
    parent = outputs[0].parent
    parent.mkdir(parents=True, exist_ok=True)
    # Hidden, so that neither a pattern in --data-path nor a folder of input takes it in.
    with TemporaryDirectory(".tmp", f".{Path(prefix).name}.", parent) as folder:
        drafts = {suffix: Path(folder, "new" + suffix) for suffix in SUFFIXES}
        drafts[".tokenizer"].mkdir()
        yield drafts
        for path in Path(folder).rglob("*"):
            _sync(path)
        _refuse_to_overwrite(outputs, inputs, overwrite)  # another run may have finished meanwhile
        with _uninterrupted():
            for path in reversed(outputs):  # an index is never beside another run's tokens
                if os.path.lexists(path):
                    path.rename(Path(folder, "old" + path.suffix))
            for draft, path in zip(drafts.values(), outputs, strict=True):
                if draft.is_dir() or draft.stat().st_size:
                    draft.rename(path)
            _sync(parent)
