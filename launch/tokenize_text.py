"""Tokenises text or conversations with a model's own tokenizer into Megatron's PREFIX.bin and .idx.

A text file is one document. JSON Lines, JSON, CSV and Parquet files hold records with the keys
messages; conversations (ShareGPT); instruction, input and output (Alpaca); prompt and completion;
text; or input_ids. Conversations go through the model's chat template, and PREFIX.mask marks the
assistant's turns, from which alone the model will learn.
"""

import argparse
import os
import signal
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from tokenizing.encoder import Encoder, Findings, Options
from tokenizing.errors import InputError, printable
from tokenizing.fields import normal_key
from tokenizing.model_files import Model
from tokenizing.output import MegatronWriter, drafted
from tokenizing.sources import FORMATS, Reader, list_files, total_size
from tokenizing.summary import describe_left_out, show_sample, summarise
from tokenizing.workers import encode_all
from tqdm import tqdm


def encode_files(
    args: argparse.Namespace, files: list[Path], encoder: Encoder, writer: MegatronWriter
) -> tuple[Findings, str]:
    """Also returns a sample."""
    findings, sample = Findings(), ""
    wait = 0.5 if sys.stderr.isatty() else 30
    with tqdm(
        total=total_size(files), unit="B", unit_scale=True, delay=wait, mininterval=wait
    ) as bar:
        reader = Reader(args.format, args.json_key, encoder.cutter, bar.update)
        rows = (row for file in files for row in reader.read(file))
        with closing(encode_all(encoder, rows, args.workers)) as batches:
            for batch in batches:
                findings.merge(batch.findings)
                writer.add(batch)
                if batch.tokens and not sample:
                    sample = show_sample(batch, encoder.tokenizer)
    if not writer.documents:
        missing = "assistant turn" if findings.counts["unanswered"] else "text"
        message = f"there is no {missing} in {', '.join(map(str, args.files))}"
        first_bad = findings.first_bad_record and f"; the first: {findings.first_bad_record}"
        raise InputError(message + describe_left_out(findings) + first_bad)
    return findings, sample


def tokenize_files(args: argparse.Namespace) -> str:
    """Returns what to tell the user."""
    files = list_files(args.files)
    total_size(files)  # a missing file is named before any work
    options = Options(
        key=args.json_key,
        ignored_keys=frozenset(map(normal_key, args.ignore_key)),
        end_token=args.end_token,
        skip_bad_records=args.skip_bad_records,
        most_tokens=args.truncate_to and args.truncate_to + 1,
    )
    inputs = [*files, Path(args.model), *filter(None, [args.chat_template])]
    with drafted(args.output, inputs, args.overwrite) as drafts, ExitStack() as open_files:
        model = Model(args.model, args.chat_template)
        vocabulary_size, vocabulary_hash = model.copy_tokenizer(drafts[".tokenizer"])
        writer = MegatronWriter(drafts, vocabulary_size, open_files)
        encoder = Encoder(model, vocabulary_size, options)
        findings, sample = encode_files(args, files, encoder, writer)
        details: dict[str, object] = {
            "model": os.fsencode(args.model).decode(errors="replace"),
            "vocabulary_size": vocabulary_size,
            "vocabulary_hash": vocabulary_hash,
            **model.special_token_ids(),
            "end_token_ids": sorted(findings.end_token_ids),
            "stop_strings": sorted(findings.stop_strings),
            "stop_sequences": sorted(findings.stop_sequences),
        }
        if findings.counts["templated"]:
            details["chat_template"] = model.default_template()
        writer.finish(details)
    return "\n".join([*summarise(writer, findings, args.output), sample])


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tokenize", description=__doc__)
    add = parser.add_argument
    files = "a file, perhaps compressed; a folder of them; or - for standard input"
    add("files", nargs="+", type=Path, metavar="FILE", help=files)
    add("--model", required=True, help="a Hugging Face folder, or a model's name on the hub")
    add("--output", required=True, metavar="PREFIX", help="writes PREFIX.bin and PREFIX.idx")
    add("--format", choices=("auto", *FORMATS), default="auto", help="auto: by name and content")
    add("--json-key", metavar="KEY", help="the key or column of a record's text, messages or ids")
    ignore = "read records and messages as if they lacked this key; can be repeated"
    add("--ignore-key", action="append", default=[], metavar="KEY", help=ignore)
    add("--end-token", metavar="TOKEN", help="ends each document (default: the model's)")
    add("--chat-template", type=Path, metavar="FILE", help="Jinja (default: the model's)")
    add("--skip-bad-records", action="store_true", help="count them, instead of stopping at one")
    cut = "cut longer conversations to fit this --seq-length, after a whole answer if one fits"
    add("--truncate-to", type=positive, metavar="SEQ_LENGTH", help=cut)
    cores = len(os.sched_getaffinity(0))
    add("--workers", type=positive, default=cores, metavar="N", help="default: one for each core")
    add("--overwrite", action="store_true", help="replace existing output")
    return parser.parse_intermixed_args(words)


def run(words: list[str] | None = None) -> None:
    try:
        report = tokenize_files(parse_arguments(words))
    except InputError as error:
        cause = str(error)
    except OSError as error:
        cause = f"{error.filename or 'cannot go on'}: {error.strerror or error}"
    except MemoryError:
        cause = "out of memory; split the longest records, or try fewer --workers"
    except KeyboardInterrupt:
        cause = "interrupted"
    else:
        encoding = sys.stdout.encoding
        print(printable(report).encode(encoding, "backslashreplace").decode(encoding))
        return
    sys.exit("tokenize: " + printable(cause).replace("\n", "\\n"))


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that drafts are removed
        if signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, signal.default_int_handler)
    run()
