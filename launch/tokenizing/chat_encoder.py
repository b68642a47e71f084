"""Tokenises conversations, and marks the tokens to learn."""

from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Encoding, Tokenizer

from .chat_template import ChatTemplate
from .conversation import Conversation


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, folder: Path, template: Path | None) -> None:
        self.template = ChatTemplate(folder, template)
        self.tokenizer = tokenizer
        self.tokenizer.post_processor = None  # it would trim spaces off the tokens' offsets
        added = self.tokenizer.get_added_tokens_decoder()
        self.markers = {token_id for token_id, token in added.items() if token.content.strip()}

    def encode(self, conversations: list[Conversation]) -> Iterator[tuple[list[int], bytes]]:
        """Tokens, and a mask that is 1 on the assistant's turns with their end tokens."""
        rendered = [self.template.render(conversation) for conversation in conversations]
        texts = [text for text, _ in rendered]
        encodings = self.tokenizer.encode_batch(texts, add_special_tokens=False)
        for (text, turns), encoding in zip(rendered, encodings, strict=True):
            yield encoding.ids, self._mask(text, turns, encoding)

    def _mask(self, text: str, turns: list[range], encoding: Encoding) -> bytes:
        tokens, offsets = encoding.ids, encoding.offsets
        ends = [end for _, end in offsets]
        mask = bytearray(len(tokens))
        for turn in turns:
            first, past = bisect_right(ends, turn.start), bisect_right(ends, turn.stop)
            # The end token is the next marker, if nothing but white space comes before it.
            for index in range(past, len(tokens)):
                if tokens[index] in self.markers:
                    past = index + 1
                    break
                if offsets[index][0] < turn.stop:  # a token that spans the turn's end
                    past = index + 1
                elif text[slice(*offsets[index])].strip():
                    break
            mask[first:past] = b"\1" * (past - first)
        return bytes(mask)
