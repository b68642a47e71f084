"""What the script says at its end: counts, what it left out, and one sample."""

import shlex
from itertools import groupby
from operator import itemgetter

from tokenizers import Tokenizer

from .encoder import Encoded, Findings
from .output import MegatronWriter

SAMPLE_TOKENS = 1 << 16
SAMPLE_RUNS = 9  # of tokens that are learned or not
RUN_CHARACTERS = 400
LEFT_OUT = {
    "blank": "blank",
    "unanswered": "with no assistant turn",
    "weightless": "with a weight of 0",
    "overlong": "with too long a prompt",
    "bad": "bad",
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def describe_left_out(findings: Findings) -> str:
    counts = findings.counts
    return "".join(f" ({counts[k]:,} {why} left out)" for k, why in LEFT_OUT.items() if counts[k])


def summarise(writer: MegatronWriter, findings: Findings, prefix: str) -> list[str]:
    documents = counted(writer.documents, "conversation" if writer.learned_tokens else "document")
    text = f"Wrote {writer.tokens:,} tokens in {documents}{describe_left_out(findings)}"
    if writer.learned_tokens:
        text += f", {writer.learned_tokens:,} of them the assistant's"
        text += f". The longest needs --seq-length {writer.longest - 1}"
    lines, counts = (
        [f"{text}. Train on them with --data-path {shlex.quote(prefix)}"],
        findings.counts,
    )
    if counts["bad"]:
        skipped = counted(counts["bad"], "bad record")
        lines.append(f"Skipped {skipped}. The first: {findings.first_bad_record}")
    if counts["cut"]:
        lines.append(f"Cut {counted(counts['cut'], 'conversation')} short.")
    if counts["stripped reasoning"]:
        lines.append(
            "The template stripped the reasoning from "
            f"{counted(counts['stripped reasoning'], 'earlier turn')}. To learn it, make each such "
            "turn the last of a record."
        )
    if counts["endless"]:
        lines.append(
            f"In {counted(counts['endless'], 'conversation')} no end of a turn is learned, so the "
            "model will not learn to stop there. The template should write one, such as "
            "{{ eos_token }}, inside its generation block if it has one."
        )
    if findings.stop_strings:
        lines.append(
            f"Turns end with {', '.join(sorted(findings.stop_strings))}, which this tokenizer has "
            "no special token for, so a server needs it as a stop string. To avoid that, add it "
            "to the tokenizer, or end turns with {{ eos_token }}."
        )
    if findings.unread_keys:
        lines.append(
            f"Keys that were not read: {', '.join(map(repr, sorted(findings.unread_keys)))}."
        )
    return lines


def show_sample(batch: Encoded, tokenizer: Tokenizer) -> str:
    """The batch's first document, with «» around what is learned."""
    length = min([*batch.ends[:1], len(batch.tokens), SAMPLE_TOKENS])
    pairs = zip(batch.tokens[:length], batch.mask or b"\1" * length, strict=False)
    runs = []
    for learned, run in groupby(pairs, key=itemgetter(1)):
        text = tokenizer.decode([token for token, _ in run], skip_special_tokens=False)
        if len(text) > RUN_CHARACTERS:
            text = f"{text[: RUN_CHARACTERS // 2]} … {text[-RUN_CHARACTERS // 2 :]}"
        runs.append(f"«{text}»" if learned else text)
    is_whole = len(runs) <= SAMPLE_RUNS and batch.ends[:1] == [length]
    sample = "".join(runs[:SAMPLE_RUNS]) + ("" if is_whole else " …")
    return f"The first, with what is learned in «»:\n{sample}"
