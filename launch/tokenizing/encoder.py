"""Turns a batch of rows into tokens and masks. This is the work that is spread over the cores."""

from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from operator import itemgetter

from .chat_template import ChatTemplate
from .conversation import Conversation
from .errors import InputError, RecordError
from .json_files import TOO_DEEP, parse_line
from .model_files import Model
from .pieces import Cutter, Piece
from .records import Completion, Document, Ids, parse_record
from .rows import JsonLine, Row
from .turns import Turn

NAMED_KEYS = 12  # that were not read


@dataclass(frozen=True)
class Options:
    key: str | None
    ignored_keys: frozenset[str]
    end_token: str | None
    skip_bad_records: bool
    most_tokens: int | None  # in a conversation


@dataclass
class Findings:
    """What the summary and the record say of the data."""

    counts: Counter[str] = field(default_factory=Counter)
    first_places: dict[bool, str] = field(default_factory=dict)  # by whether there is a mask
    first_bad_record: str = ""
    unread_keys: set[str] = field(default_factory=set)
    end_token_ids: set[int] = field(default_factory=set)
    stop_strings: set[str] = field(default_factory=set)
    stop_sequences: set[tuple[int, ...]] = field(default_factory=set)

    def merge(self, later: "Findings") -> None:
        self.counts += later.counts
        self.first_bad_record = self.first_bad_record or later.first_bad_record
        self.unread_keys = set(sorted(self.unread_keys | later.unread_keys)[:NAMED_KEYS])
        self.end_token_ids |= later.end_token_ids
        self.stop_strings |= later.stop_strings
        self.stop_sequences |= later.stop_sequences
        for masked, place in later.first_places.items():
            self.expect(masked, place)

    def expect(self, masked: bool, place: str) -> None:
        self.first_places.setdefault(masked, place)
        if len(self.first_places) > 1:
            kinds = {True: "a conversation", False: "text"}
            both = ", but ".join(f"{at} is {kinds[kind]}" for kind, at in self.first_places.items())
            raise InputError(f"{both}; tokenise each kind by itself, and blend them in --data-path")


@dataclass
class Encoded:
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    mask: bytearray = field(default_factory=bytearray)
    ends: list[int] = field(default_factory=list)  # of documents; the last may go on
    findings: Findings = field(default_factory=Findings)


class Encoder:
    def __init__(self, model: Model, vocabulary_size: int, options: Options) -> None:
        self.model, self.vocabulary_size, self.options = model, vocabulary_size, options
        self.tokenizer = model.tokenizer.backend_tokenizer
        probe = self.tokenizer.encode("a")
        added = takewhile(lambda sequence: sequence is None, probe.sequence_ids)
        self.start_tokens = array("i", probe.ids[: len(list(added))])
        self.tokenizer.post_processor = None  # it would trim spaces off the tokens' offsets
        self.added_tokens: dict[str, int] = model.tokenizer.get_added_vocab()
        self.added_ids = set(self.added_tokens.values())
        self.cutter = Cutter(self.tokenizer)
        self.template = ChatTemplate(model.tokenizer, str(model.template_file or model.name))

    @cached_property
    def end_token(self) -> int:
        """Conversations do without."""
        return self.model.end_token(self.options.end_token)

    def encode(self, rows: list[Row]) -> Encoded:
        out = Encoded()
        self.template.forget()  # so that no result depends on which worker had which batch
        for row in rows:
            length = len(out.tokens)
            try:
                self._add_row(row, out)
                continue
            except RecordError as error:
                cause = str(error)
            except RecursionError:
                cause = TOO_DEEP
            if not self.options.skip_bad_records:
                raise InputError(
                    f"{row.place}: {cause}. --skip-bad-records leaves such records out"
                )
            del out.tokens[length:]
            out.findings.counts["bad"] += 1
            out.findings.first_bad_record = out.findings.first_bad_record or f"{row.place}: {cause}"
        return out

    def _add_row(self, row: Row, out: Encoded) -> None:
        value = row.value
        if isinstance(value, RecordError):
            raise value
        length = len(out.tokens)
        if isinstance(value, Piece):
            self._add_piece(value, out)
            masked = False
        else:
            given = parse_line(value.text) if isinstance(value, JsonLine) else value
            record = parse_record(given, self.options.key, self.options.ignored_keys)
            out.findings.unread_keys.update(record.unread_keys)
            mask_length = len(out.mask)
            self._add_document(record.document, out)
            masked = len(out.mask) > mask_length
        if len(out.tokens) > length:
            out.findings.expect(masked, row.place)

    def _add_document(self, document: Document | None, out: Encoded) -> None:
        if isinstance(document, str):
            for piece in self.cutter.cut([_checked(document)]):
                self._add_piece(piece, out)
        elif isinstance(document, Ids):
            self._add_ids(document, out)
        elif isinstance(document, Completion):
            self._add_completion(document, out)
        elif document is None:
            out.findings.counts["weightless"] += 1
        elif document.learned:
            self._add_conversation(document, out)
        else:
            out.findings.counts["unanswered"] += 1

    def _without_space_after_end(self, text: str) -> str:
        """Or the end token that a file has before its last line break would come twice."""
        stripped = text.rstrip()
        return stripped if stripped.endswith(self.tokenizer.id_to_token(self.end_token)) else text

    def _missing_start(self, tokens: "array[int]") -> "array[int]":
        has_them = tokens[: len(self.start_tokens)] == self.start_tokens
        return array("i") if has_them else self.start_tokens

    def _add_piece(self, piece: Piece, out: Encoded) -> None:
        if piece.is_first and piece.is_last and not piece.text.strip():
            out.findings.counts["blank"] += 1
            return
        text = self._without_space_after_end(piece.text) if piece.is_last else piece.text
        (encoding,) = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)
        tokens = array("i", encoding.ids[piece.context_tokens :])
        if piece.is_first:
            out.tokens += self._missing_start(tokens)
        out.tokens += tokens
        if piece.is_last:
            if not tokens or tokens[-1] != self.end_token:
                out.tokens.append(self.end_token)
            out.ends.append(len(out.tokens))
            out.findings.end_token_ids.add(self.end_token)

    def _add_ids(self, document: Ids, out: Encoded) -> None:
        ids = document.ids
        if not ids:
            out.findings.counts["blank"] += 1
            return
        for extreme in (min(ids), max(ids)):
            if not 0 <= extreme < self.vocabulary_size:
                raise RecordError(
                    f"token {ids.index(extreme) + 1} has the id {extreme}, and those of "
                    f"{self.model.name} are 0 to {self.vocabulary_size - 1}; give the tokenizer "
                    "that made the ids as --model"
                )
        if ids[-1] == self.model.tokenizer.eos_token_id:
            out.findings.end_token_ids.add(ids[-1])
        if document.mask is None:
            out.tokens.extend(ids)
            out.ends.append(len(out.tokens))
        else:
            self._add_masked(array("i", ids), bytearray(document.mask), out)

    def _add_completion(self, document: Completion, out: Encoded) -> None:
        text = document.prompt + self._without_space_after_end(document.completion)
        if not text.strip():
            out.findings.counts["blank"] += 1
            return
        tokens, mask = self._encode_turns(text, [Turn(len(document.prompt), len(text), "")])
        if not mask or not mask[-1] or tokens[-1] != self.end_token:
            tokens.append(self.end_token)
            mask.append(1)
        start = self._missing_start(tokens)
        self._add_masked(start + tokens, bytearray(len(start)) + mask, out)
        out.findings.end_token_ids.add(self.end_token)

    def _add_conversation(self, conversation: Conversation, out: Encoded) -> None:
        rendering, findings = self.template.render(conversation), out.findings
        if not self._add_masked(*self._encode_turns(rendering.text, rendering.turns), out):
            return
        findings.counts["templated"] += 1
        findings.counts["stripped reasoning"] += rendering.stripped_reasoning
        findings.unread_keys.update(
            k for k in conversation.unknown_keys if k not in rendering.source
        )
        markers = {turn.end_marker: turn.stop for turn in rendering.turns if turn.end_marker}
        findings.counts["endless"] += not markers
        for marker, stop in markers.items():
            if marker in self.added_tokens and not self.tokenizer.encode_special_tokens:
                findings.end_token_ids.add(self.added_tokens[marker])
            else:
                findings.stop_strings.add(marker)
                if sequence := self._stop_sequence(marker, rendering.text[stop : stop + 2]):
                    findings.stop_sequences.add(sequence)

    def _stop_sequence(self, marker: str, following: str) -> tuple[int, ...]:
        """The marker's tokens as they are learned, but for the first, which the end of an answer
        can merge with. Too little of a short marker is left to stop at."""
        encoding = self.tokenizer.encode(marker + following, add_special_tokens=False)
        pairs = zip(encoding.ids, encoding.offsets, strict=True)
        inside = tuple(token for token, (start, _) in pairs if 0 < start < len(marker))
        return inside if len(inside) > 1 else ()

    def _add_masked(self, tokens: "array[int]", mask: bytearray, out: Encoded) -> bool:
        """Returns whether it had anything to learn. The first token is nobody's target."""
        counts, most = out.findings.counts, self.options.most_tokens
        if mask.find(1, 1) < 0:
            counts["unanswered"] += 1
            return False
        if most and len(tokens) > most:
            # After a whole turn if one fits, so that the model sees no answer without its end.
            length = mask.rfind(b"\1\0", 1, most + 1) + 1 or most
            del tokens[length:], mask[length:]
            if mask.find(1, 1) < 0:
                counts["overlong"] += 1
                return False
            counts["cut"] += 1
        out.tokens += tokens
        out.mask += mask
        out.ends.append(len(out.tokens))
        return True

    def _encode_turns(self, text: str, turns: list[Turn]) -> tuple["array[int]", bytearray]:
        """The mask has each token with a character in a turn."""
        tokens, mask, origin = array("i"), bytearray(), 0
        for piece in self.cutter.cut([_checked(text)]):
            encoding = self.tokenizer.encode(piece.text, add_special_tokens=False)
            ids, offsets = encoding.ids, encoding.offsets
            origin -= piece.context_characters
            learned = bytearray(len(ids))
            for turn in turns:
                start, stop = turn.start - origin, turn.stop - origin
                first = bisect_right(offsets, start, key=itemgetter(1))
                past = bisect_left(offsets, stop, key=itemgetter(0))
                if start >= stop or first >= past:
                    continue
                # A header's token can take the white space beside it, which makes it no answer.
                if offsets[first][0] < start and ids[first] in self.added_ids:
                    first += piece.text[start : offsets[first][1]].isspace()
                if offsets[past - 1][1] > stop and ids[past - 1] in self.added_ids:
                    past -= piece.text[offsets[past - 1][0] : stop].isspace()
                learned[first:past] = b"\1" * (past - first)
            tokens.extend(ids[piece.context_tokens :])
            mask += learned[piece.context_tokens :]
            origin += len(piece.text)
        return tokens, mask


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = text[error.start]
        raise RecordError(f"it holds {half!a}, which is half of a character") from None
    return text
