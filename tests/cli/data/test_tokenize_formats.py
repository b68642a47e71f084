"""The files that launch/tokenize reads: formats, compression, folders, pipes, and bad records."""

import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess

import pyarrow
import pyarrow.parquet
import pytest
from test_tokenize import TEXTS, json_lines, read_documents, work  # noqa: F401

# ruff: noqa: F811

RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = json_lines(TEXTS).encode()


def table(header=("id", "text"), **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *enumerate(TEXTS)])
    return file.getvalue()


def parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file, row_group_size=2)
    return file.getvalue()


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


GOOD_FILES = {
    "part-00000": LINES,
    "lines.txt": LINES,
    "lines.json": LINES,
    "array.json": json.dumps(RECORDS),
    "indented.jsonl": "\ufeff" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
    "objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "array": json.dumps(RECORDS),
    "joined.jsonl": "".join("\ufeff" + json_lines([text]) for text in TEXTS),
    "a.jsonl.gz": gzip.compress(LINES[:9]) + gzip.compress(LINES[9:]),
    "a.jsonl.zst": zstd(LINES[:9]) + zstd(LINES[9:]),
    "a.jsonl.bz2": bz2.compress(LINES),
    "a.jsonl.xz": lzma.compress(LINES),
    "compressed": zstd(LINES),
    "a.parquet": parquet(RECORDS),
    "table": parquet(RECORDS),
    "a.parquet.gz": gzip.compress(parquet(RECORDS)),
    "a.csv": table(),
    "table.txt": table(),
    "typed.csv": "id, text\n" + "".join(f'1, "{text}"\n' for text in TEXTS),
    "EXCEL.CSV": "\ufeff" + table(("Id", " Text "), delimiter=";") + ";\r\n\r\n",
    "a.tsv.gz": gzip.compress(table(delimiter="\t").encode()),
}


@pytest.mark.parametrize("name", GOOD_FILES)
def test_each_format_gives_the_same_documents(work, name):
    assert work.documents({name: GOOD_FILES[name]}) == work.expected(TEXTS)


@pytest.mark.parametrize(
    "text", ["[1] a cat", "{a cat}", "the cat, the mat\na dog, a cat\n", "text\n"]
)
def test_text_that_resembles_records_is_text(work, text):
    assert work.documents({"a.txt": text}) == work.expected([text])


def test_records_can_be_read_as_text_on_request(work):
    assert work.documents({"a": LINES}, "--format", "text") == work.expected([LINES.decode()])


def test_an_array_is_read_across_blocks(work, monkeypatch):
    monkeypatch.setattr("tokenizing.json_files.BLOCK_CHARACTERS", 3)
    records = [record | {"n": -1.5e-7, "flags": [True, None]} for record in RECORDS]
    assert work.documents({"a.json": json.dumps(records, indent=1)}) == work.expected(TEXTS)


def test_a_folder_is_its_files_in_order_of_name(work):
    files = {"b/0.txt": TEXTS[1], "c.jsonl": json_lines(TEXTS[2:]), "a.txt": TEXTS[0]}
    files |= {".a.crc": b"\xff", "_SUCCESS": "", "README.md": "a cat"}
    work.words({f"data/{name}": content for name, content in files.items()})
    assert work.documents({}, "data") == work.expected(TEXTS)


def test_standard_input_and_other_pipes(work):
    work.words({"a.gz": gzip.compress(LINES), "b": parquet(RECORDS)})
    script = 'cat b | "$@" - <(zcat a.gz)'
    done = subprocess.run(
        ["bash", "-c", script, "bash", *work.command({})], cwd=work.folder, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert read_documents(work.prefix)[1] == work.expected(TEXTS * 2)


def test_ids_are_stored_as_they_are(work):
    files = {"a.parquet": parquet([{"input_ids": [5, 6, 1]}]), "b.csv": 'input_ids\n"[7, 8]"'}
    assert work.documents(files) == [[5, 6, 1], [7, 8]]


DEEP = '{"text": "a", "b": ' + "[" * 100_000 + "]" * 100_000 + "}"
BAD_FILES = {
    "syntax.jsonl": ('{"text": "a"}\n\n{"text": "b\n', ":3: not JSON"),
    "first.jsonl": ('{"text": "a",\n{"text": "b"}', ":1: not JSON"),
    "part-00001": (LINES[5:], ":1: not JSON"),
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', ":2: not JSON at the end of the file"),
    "comma.json": ('[\n{"text": "a"}\n{"text": "b"}]', ":3: not JSON"),
    "strings.json": ('[{"text": "a"},\n"b"]', ":2 (record 2): a record must be a JSON object"),
    "deep.jsonl": (DEEP, ":1: its JSON is nested too deeply"),
    "deep.json": (f"[{DEEP}]", ":1 (record 1): its JSON is nested too deeply"),
    "field.jsonl": (json.dumps({"messages": "[" * 100_000}), ":1: its JSON is nested too deeply"),
    "key.jsonl": ('{"body": "a"}', ":1: its keys ['body'] are none of those"),
    "null.jsonl": ('{"text": null}', ":1: 'text' is null"),
    "half.jsonl": ('{"text": "\\ud83d"}', ":1: it holds '\\ud83d'"),
    "id.jsonl": ('{"input_ids": [1, 9999]}', ":1: token 2 has the id 9999"),
    "negative.jsonl": ('{"input_ids": [-100]}', ":1: token 1 has the id -100"),
    "float.jsonl": ('{"input_ids": [1.5]}', ":1: 'input_ids' must be a list of whole numbers"),
    "latin-1.txt": (b"a cat\n" * 20_000 + b"caf\xe9", ":20001: byte 0xe9 is not UTF-8"),
    "latin-1.csv": (b"text\na\ncaf\xe9", ":3: byte 0xe9 is not UTF-8"),
    "utf-16.txt": ("a cat".encode("utf-16-le"), ":1: byte 0x00 is not UTF-8"),
    "title.csv": ("My data\n" + table(), ":1: the first row must name the columns"),
    "unnamed": ("question,answer\na,b\n", ":1: the first row must name the columns"),
    "twice.csv": ("text,text\na,b", ":1: 2 columns are named 'text'"),
    "wide.csv": ('text\n"a\nb"\na cat, a dog', ":4: the row has 2 cells and the header 1"),
    "quote.csv": ('text\na\n"b\nc', ":3: not CSV"),
    "null.parquet": (parquet([*RECORDS, {"text": None}]), ": row 4: 'text' is null"),
    "cut.parquet": (parquet(RECORDS)[:-9], " cannot be read"),
    "cut.gz": (gzip.compress(LINES)[:-9], " cannot be read"),
    "cut.zst": (zstd(LINES)[:-9], " cannot be read"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_input_gets_one_message_and_leaves_nothing(work, name):
    content, message = BAD_FILES[name]
    assert name + message in work.error({name: content})
    assert not work.outputs()


def test_input_with_nothing_in_it_is_refused(work):
    assert "there is no text in a.txt, b.json" in work.error({"a.txt": "\n", "b.json": "[]"})


def test_bad_records_are_skipped_and_counted_on_request(work):
    files = {
        "a.jsonl": b"{\n" + LINES + b'{"text": "\xe9"}\n' + DEEP.encode(),
        "b.csv": "text\na,b",
    }
    assert work.documents(files, "--skip-bad-records") == work.expected(TEXTS)
    assert "Skipped 4 bad records. The first: a.jsonl:1: not JSON" in work.said
