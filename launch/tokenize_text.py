"""Tokenises text with a model's own tokenizer into Megatron's PREFIX.bin and PREFIX.idx.

A text file is one document. A JSON Lines file (.jsonl, .ndjson or .json) holds one on each line.
A document gets the start token if the tokenizer adds one, and always the model's end token.
"""

import argparse
import json
import os
import re
import signal
import struct
import sys
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tqdm import tqdm

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "config.json"]

# The tokenizer needs about a hundred bytes for each character, so long documents go in pieces.
PIECE_CHARACTERS = 1 << 16
BATCH_CHARACTERS = 1 << 21
CONTEXT_CHARACTERS = 16
# Where a token starts anyway: at the space between two words, or at a word that opens a line.
TOKEN_BOUNDARY = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\w)")
SURROGATE = re.compile("[\ud800-\udfff]")
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that did not decode


class InputError(Exception):
    """A mistake of the user's, reported without a traceback."""


@dataclass(frozen=True)
class Piece:
    """Part of a document, with the characters just before it."""

    context: str
    text: str
    ends_document: bool


class DocumentReader:
    """Streams the documents of files as pieces, leaving out blank documents."""

    def __init__(self, file_format: str, json_key: str, progress: tqdm) -> None:
        self.file_format, self.json_key, self.progress = file_format, json_key, progress
        self.blank_documents = 0

    def read(self, path: Path) -> Iterator[Piece]:
        is_json = self.file_format == "jsonl" or (
            self.file_format == "auto" and path.suffix.lower() in JSON_LINES_SUFFIXES
        )
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            if not is_json:
                yield from self._cut(self._checked(path, read_blocks(file)))
                return
            for number, line in enumerate(self._checked(path, file), 1):
                if line.strip():
                    yield from self._cut([parse_record(line, self.json_key, f"{path}:{number}")])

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


def parse_record(line: str, key: str, place: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{place}: not JSON at column {error.pos + 1} ({error.msg}); "
            "each line must be one whole JSON object"
        ) from None
    if not isinstance(record, dict):
        raise InputError(f'{place}: each line must be a JSON object, like {{"{key}": "..."}}')
    if key not in record:
        raise InputError(f"{place}: no key {key!r} among {list(record)}; name one with --json-key")
    text = record[key]
    if not isinstance(text, str):
        raise InputError(f"{place}: {key!r} must be a string, not {json.dumps(text)[:40]}")
    if half := SURROGATE.search(text):
        raise InputError(f"{place}: {key!r} holds {half[0]!a}, which is half of a character")
    return text


def find_model_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if Path(model).exists():
        raise InputError(f"--model {model} is a file; give the folder that holds tokenizer.json")
    try:
        return Path(snapshot_download(model, allow_patterns=TOKENIZER_FILES))
    except Exception as error:  # the hub's errors have no common base
        cause = " ".join(str(error).split())
        raise InputError(f"--model {model} is not a folder, and the hub says: {cause}") from None


def read_setting(path: Path, key: str) -> object:
    if not path.exists():
        return None
    try:
        settings: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
        return settings.get(key)
    except (ValueError, AttributeError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from None


def load_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists():
        raise InputError(f"{folder} has no tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"{path} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def find_end_token(tokenizer: Tokenizer, folder: Path, chosen: str | None) -> int:
    token = chosen or read_setting(folder / "tokenizer_config.json", "eos_token")
    if isinstance(token, dict):
        token = token.get("content")
    if isinstance(token, str):
        token_id: object = tokenizer.token_to_id(token)
    else:
        token = read_setting(folder / "config.json", "eos_token_id")
        token_id = token[0] if isinstance(token, list) and token else token
    if isinstance(token_id, int) and token_id >= 0 and tokenizer.id_to_token(token_id):
        return token_id
    cause = "names no end token" if token is None else f"has no token {token!r}"
    raise InputError(f"the tokenizer in {folder} {cause}; choose one with --end-token")


class Encoder:
    """Turns pieces into the tokens that their whole document would have had."""

    def __init__(self, folder: Path, end_token: str | None) -> None:
        self.tokenizer = load_tokenizer(folder)
        self.end_token = find_end_token(self.tokenizer, folder, end_token)
        self.vocabulary_size: int = max(self.tokenizer.get_vocab().values()) + 1
        probe = self.tokenizer.encode("a")
        added = takewhile(lambda sequence: sequence is None, probe.sequence_ids)
        self.start_tokens: list[int] = probe.ids[: len(list(added))]

    def encode(self, pieces: list[Piece]) -> Iterator[list[int]]:
        texts = [piece.context + piece.text for piece in pieces]
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        for piece, encoding in zip(pieces, encodings, strict=True):
            if piece.context:
                tokens = self._without_context(piece, encoding.ids)
            else:
                tokens = self.start_tokens + encoding.ids
            yield [*tokens, self.end_token] if piece.ends_document else tokens

    def _without_context(self, piece: Piece, tokens: list[int]) -> list[int]:
        """The context took whatever the tokenizer puts before a text, such as a space."""
        context = self._encode_plain(piece.context)
        if tokens[: len(context)] == context:
            return tokens[len(context) :]
        return self._encode_plain(piece.text)  # a token spans the cut

    def _encode_plain(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)


class MegatronWriter:
    """Writes tokens as they come, a sequence for each document, and the index at the end."""

    def __init__(self, tokens_file: BinaryIO, vocabulary_size: int) -> None:
        self.tokens_file = tokens_file
        self.type_code, self.dtype = ("H", 8) if vocabulary_size < 65500 else ("i", 4)
        self.lengths = array("i")
        self.open_length = 0

    def add(self, tokens: list[int], ends_document: bool) -> None:
        self.tokens_file.write(array(self.type_code, tokens))
        self.open_length += len(tokens)
        if self.open_length >= 2**31:
            raise InputError("a document has 2^31 tokens or more; split its file into several")
        if ends_document:
            self.lengths.append(self.open_length)
            self.open_length = 0

    def write_index(self, file: BinaryIO) -> None:
        count, token_bytes = len(self.lengths), array(self.type_code).itemsize
        starts = accumulate((length * token_bytes for length in self.lengths[:-1]), initial=0)
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, self.dtype, count, count + 1))
        file.write(self.lengths)
        file.write(array("q", starts))
        file.write(array("q", range(count + 1)))


def in_batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def write_dataset(args: argparse.Namespace, tokens_file: BinaryIO, index_file: BinaryIO) -> str:
    """Returns what was written, in words."""
    encoder = Encoder(find_model_folder(args.model), args.end_token)
    writer = MegatronWriter(tokens_file, encoder.vocabulary_size)
    size = sum(path.stat().st_size for path in args.files)
    seconds = 0.5 if sys.stderr.isatty() else 30
    with tqdm(total=size, unit="B", unit_scale=True, delay=seconds, mininterval=seconds) as bar:
        reader = DocumentReader(args.format, args.json_key, bar)
        for batch in in_batches(piece for path in args.files for piece in reader.read(path)):
            for piece, tokens in zip(batch, encoder.encode(batch), strict=True):
                writer.add(tokens, piece.ends_document)
    if not writer.lengths:
        raise InputError(f"there is no text in {', '.join(map(str, args.files))}")
    writer.write_index(index_file)
    documents = f"{len(writer.lengths):,} document{'s' * (len(writer.lengths) > 1)}"
    blank = f" ({reader.blank_documents:,} blank left out)" if reader.blank_documents else ""
    return f"{sum(writer.lengths):,} tokens in {documents}{blank}"


def refuse_to_overwrite(outputs: list[Path], args: argparse.Namespace) -> None:
    for path in filter(Path.exists, outputs):
        if any(path.samefile(source) for source in args.files):
            raise InputError(f"{path} is also an input; choose another --output")
        if not args.overwrite:
            raise InputError(f"{path} exists; choose another --output, or pass --overwrite")


def tokenize_files(args: argparse.Namespace) -> None:
    if not args.output or args.output.endswith("/"):
        raise InputError(f"--output needs a file name too, such as {args.output}corpus")
    outputs = [Path(args.output + suffix) for suffix in (".bin", ".idx")]
    drafts = [Path(f"{path}.{os.getpid()}.tmp") for path in outputs]
    refuse_to_overwrite(outputs, args)
    outputs[0].parent.mkdir(parents=True, exist_ok=True)
    try:
        with drafts[0].open("wb") as tokens_file, drafts[1].open("wb") as index_file:
            summary = write_dataset(args, tokens_file, index_file)
            for file in (tokens_file, index_file):
                file.flush()
                os.fsync(file.fileno())
        refuse_to_overwrite(outputs, args)  # another run may have finished meanwhile
        outputs[1].unlink(missing_ok=True)  # an index is never beside another run's tokens
        for draft, path in zip(drafts, outputs, strict=True):
            draft.replace(path)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)
    print(f"Wrote {summary}. Train on them with --data-path {args.output}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tokenize", description=__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="UTF-8 text or JSON Lines")
    add("--model", required=True, help="a Hugging Face folder, or a model's name on the hub")
    add("--output", required=True, metavar="PREFIX", help="writes PREFIX.bin and PREFIX.idx")
    add("--json-key", default="text", help="the key of a record's text (default: text)")
    add("--format", choices=("auto", "text", "jsonl"), default="auto", help="auto: by extension")
    add("--end-token", metavar="TOKEN", help="ends each document (default: the model's)")
    add("--overwrite", action="store_true", help="replace existing output")
    return parser.parse_args()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that drafts are removed
    try:
        tokenize_files(parse_arguments())
    except InputError as error:
        sys.exit(f"tokenize: {error}")
    except OSError as error:
        sys.exit(f"tokenize: {error.filename or 'cannot go on'}: {error.strerror}")
    except KeyboardInterrupt:
        sys.exit("tokenize: interrupted")


if __name__ == "__main__":
    main()
