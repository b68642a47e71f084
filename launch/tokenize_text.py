"""Tokenises text or conversations with a model's own tokenizer into Megatron's PREFIX.bin and .idx.

A text file is one document. A JSON Lines file (.jsonl, .ndjson or .json) holds one on each line.
A document gets the start token if the tokenizer adds one, and always the model's end token.
A record with "messages" is a conversation: it goes through the model's chat template, and
PREFIX.mask marks the assistant's turns, from which alone the model will learn.
"""

import argparse
import signal
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from tokenizing import InputError
from tokenizing.chat_encoder import ChatEncoder
from tokenizing.conversation import Conversation
from tokenizing.documents import DocumentReader, Piece
from tokenizing.model_files import find_model_folder, identify_vocabulary, load_tokenizer
from tokenizing.output import MegatronWriter, drafted
from tokenizing.text_encoder import TextEncoder
from tqdm import tqdm

BATCH_CHARACTERS = 1 << 21


def in_batches(items: Iterable[Piece | Conversation]) -> Iterator[list[Piece | Conversation]]:
    batch, characters = [], 0
    for item in items:
        batch.append(item)
        characters += len(item.text if isinstance(item, Piece) else str(item))
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


class Encoders:
    """Makes only the encoder that the input needs: each asks other things of the model's folder."""

    def __init__(self, folder: Path, args: argparse.Namespace) -> None:
        self.tokenizer, self.folder, self.args = load_tokenizer(folder), folder, args
        self.unanswered_conversations = 0

    @cached_property
    def text(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, self.folder, self.args.end_token)

    @cached_property
    def chat(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.folder, self.args.chat_template)

    def write(self, batch: list[Piece | Conversation], writer: MegatronWriter) -> None:
        if pieces := [item for item in batch if isinstance(item, Piece)]:
            for piece, tokens in zip(pieces, self.text.encode(pieces), strict=True):
                writer.add(tokens, piece.ends_document)
        if conversations := [item for item in batch if isinstance(item, Conversation)]:
            for tokens, mask in self.chat.encode(conversations):
                if 1 in mask[1:]:
                    writer.add_conversation(tokens, mask)
                else:
                    self.unanswered_conversations += 1


def summarise(writer: MegatronWriter, blank: int, unanswered: int) -> str:
    count = len(writer.lengths)
    kind = "conversation" if writer.learned_tokens else "document"
    text = f"{sum(writer.lengths):,} tokens in {count:,} {kind}{'s' * (count > 1)}"
    if blank:
        text += f" ({blank:,} blank left out)"
    if unanswered:
        text += f" ({unanswered:,} with no assistant turn left out)"
    if writer.learned_tokens:
        text += f", {writer.learned_tokens:,} of them the assistant's"
        text += f". The longest needs --seq-length {max(writer.lengths) - 1}"
    return text


def tokenize_files(args: argparse.Namespace) -> None:
    size = sum(path.stat().st_size for path in args.files)
    seconds = 0.5 if sys.stderr.isatty() else 30
    with (
        drafted(args.output, args.files, args.overwrite) as files,
        tqdm(total=size, unit="B", unit_scale=True, delay=seconds, mininterval=seconds) as bar,
    ):
        encoders = Encoders(find_model_folder(args.model), args)
        vocabulary_size, vocabulary_hash = identify_vocabulary(encoders.folder)
        writer = MegatronWriter(files, vocabulary_size)
        reader = DocumentReader(args.format, args.json_key, bar)
        for batch in in_batches(item for path in args.files for item in reader.read(path)):
            encoders.write(batch, writer)
        if not writer.lengths:
            missing = "assistant turn" if encoders.unanswered_conversations else "text"
            raise InputError(f"there is no {missing} in {', '.join(map(str, args.files))}")
        writer.finish(args.model, vocabulary_hash)
    summary = summarise(writer, reader.blank_documents, encoders.unanswered_conversations)
    print(f"Wrote {summary}. Train on them with --data-path {args.output}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tokenize", description=__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="UTF-8 text or JSON Lines")
    add("--model", required=True, help="a Hugging Face folder, or a model's name on the hub")
    add("--output", required=True, metavar="PREFIX", help="writes PREFIX.bin and PREFIX.idx")
    add("--json-key", help="the key of a record's text or messages (default: messages, or text)")
    add("--format", choices=("auto", "text", "jsonl"), default="auto", help="auto: by extension")
    add("--end-token", metavar="TOKEN", help="ends each document (default: the model's)")
    add("--chat-template", type=Path, metavar="FILE", help="Jinja (default: the model's)")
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
