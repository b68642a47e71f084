"""Cuts long text where that changes no token: a tokenizer takes about 160 bytes for each byte."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tokenizers import Tokenizer

PIECE_CHARACTERS = 1 << 17
CONTEXT_CHARACTERS = 256
LONGEST_PIECE = 4 * PIECE_CHARACTERS


class Piece(NamedTuple):
    """Its context is the text before it, which takes what a tokenizer adds at a text's start."""

    text: str  # with the context
    context_characters: int
    context_tokens: int
    is_first: bool
    is_last: bool


class Cutter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def cut(self, blocks: Iterable[str]) -> Iterator[Piece]:
        text, start, middle = "", 0, PIECE_CHARACTERS
        context, is_first = (0, 0), True
        for block in blocks:
            text, start, middle = text[start:] + block, 0, middle - start
            while middle + 2 * CONTEXT_CHARACTERS < len(text):
                window = middle - CONTEXT_CHARACTERS
                found = self._boundary(text[window : middle + 2 * CONTEXT_CHARACTERS])
                if not found and middle - start < LONGEST_PIECE:
                    middle += 16 * CONTEXT_CHARACTERS
                    continue
                found = found or (0, 0)  # the tokens at this cut may differ, but no text is lost
                yield Piece(text[start : window + found[0]], *context, is_first, is_last=False)
                start, middle = window, window + PIECE_CHARACTERS
                context, is_first = found, False
        yield Piece(text[start:], *context, is_first, is_last=True)

    def _tokens(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        return list(zip(encoding.ids, encoding.offsets, strict=True))

    def _boundary(self, window: str) -> tuple[int, int] | None:
        """The characters and tokens before a place in the window's middle where a token starts
        wherever the window does. In a long run of digits or of one letter there is none."""
        tokens, shifted = self._tokens(window), self._tokens(window[1:])
        for count in range(1, len(tokens)):
            at, end_before = tokens[count][1][0], tokens[count - 1][1][1]
            if at < CONTEXT_CHARACTERS or at < end_before:  # one character can be several tokens
                continue
            if at > CONTEXT_CHARACTERS * 3 // 2:
                break
            rest = [token for token, _ in tokens[count:]]
            stable = rest == [token for token, (start, _) in shifted if start + 1 >= at]
            if stable and self._tokens(window[:at]) == tokens[:count]:
                return at, count
        return None
