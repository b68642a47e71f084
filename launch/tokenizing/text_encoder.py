"""Tokenises plain documents."""

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from tokenizers import Tokenizer

from .documents import Piece
from .model_files import find_end_token


class TextEncoder:
    """Turns pieces into the tokens that their whole document would have had."""

    def __init__(self, tokenizer: Tokenizer, folder: Path, end_token: str | None) -> None:
        self.tokenizer = tokenizer
        self.end_token = find_end_token(self.tokenizer, folder, end_token)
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
