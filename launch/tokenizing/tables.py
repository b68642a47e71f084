"""Reads CSV and Parquet files."""

import csv
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import IO

import pyarrow.parquet

from .errors import InputError, RecordError, excerpt
from .fields import normal_key
from .records import MAIN_KEYS, SHAPES
from .rows import Row, describe_bad_byte

DELIMITERS = ",\t;|"
COLUMN_NAME = re.compile(r"[A-Za-z_][\w.-]*|")
PARQUET_BATCH_BYTES = 1 << 20

csv.field_size_limit(2**31 - 1)


def _first_rows(head: str, delimiter: str) -> list[list[str]]:
    rows = csv.reader(head.replace("\0", "").split("\n"), delimiter=delimiter)
    return list(islice((row for row in rows if any(map(str.strip, row))), 4)) or [[]]


def _names_data(header: list[str], key: str | None) -> bool:
    return any(normal_key(name) in (*MAIN_KEYS, key and normal_key(key)) for name in header)


def _delimiter_of(head: str, key: str | None) -> str:
    def merit(delimiter: str) -> tuple[bool, int]:
        header = _first_rows(head, delimiter)[0]
        return _names_data(header, key), len(header)

    return max(DELIMITERS, key=merit)


def looks_like_csv(head: str, key: str | None) -> bool:
    """Whether a file that is not named as a table starts with a header and rows to match."""
    header, *rows = _first_rows(head, _delimiter_of(head, key))
    if not rows:
        return False
    if len(header) == 1:
        return header[0] in (*MAIN_KEYS, key)
    plain_names = all(map(COLUMN_NAME.fullmatch, header)) and sum(map(bool, header)) > 1
    if _names_data(header, key):
        return plain_names or len(rows[0]) == len(header)
    return plain_names and all(len(row) == len(header) for row in rows)


def read_csv(file: IO[str], name: str, head: str, key: str | None) -> Iterator[Row]:
    """By the standard library, which gives lines' numbers and never takes text for a number."""
    delimiter = _delimiter_of(head, key)
    # A space at the start of a completion is data, unless the header has such spaces too.
    spaced = {name[:1] for name in _first_rows(head, delimiter)[0][1:]} == {" "}
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"{name}:{line}", reader.line_num + 1
            text = "".join(cells)
            if not text.strip() or (header and cells == header):  # files joined by cat repeat it
                continue
            if header:
                yield Row(place, _csv_record(header, cells, text), len(text))
            else:
                header = _checked_header(cells, place, key)
    except csv.Error as error:
        raise InputError(
            f"{name}:{line}: not CSV ({error}); put a cell that has quotes in quotes, and double "
            "those within it"
        ) from None


def _checked_header(cells: list[str], place: str, key: str | None) -> list[str]:
    if not _names_data(cells, key):
        raise InputError(
            f"{place}: the first row must name the columns ({SHAPES}), and it is {excerpt(cells)}; "
            "remove any rows above the names, choose a column with --json-key, or for plain text "
            "pass --format text"
        )
    for name, count in Counter(cells).items():
        if count > 1 and name.strip():
            raise InputError(f"{place}: {count} columns are named {name!r}; keep one")
    return cells


def _csv_record(header: list[str], cells: list[str], text: str) -> object:
    if cause := describe_bad_byte(text):
        return RecordError(cause)
    if any(header[len(cells) :]) or any(cells[len(header) :]):
        return RecordError(
            f"the row has {len(cells)} cells and the header {len(header)}; put a cell that has the "
            "separator or a line break in quotes"
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}


def read_parquet(file: IO[bytes], name: str) -> Iterator[Row]:
    if not file.seekable():  # the table of contents is at the end
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            yield from read_parquet(copy, name)
        return
    table = pyarrow.parquet.ParquetFile(file, buffer_size=PARQUET_BATCH_BYTES, pre_buffer=False)
    number = 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        rows = min(256, 1 + PARQUET_BATCH_BYTES * group.num_rows // (group.total_byte_size + 1))
        for batch in table.iter_batches(rows, row_groups=[index], use_threads=False):
            size = batch.nbytes // batch.num_rows
            try:
                records = batch.to_pylist(maps_as_pydicts="strict")
            except (ValueError, KeyError, OverflowError) as error:
                raise InputError(
                    f"{name}: rows {number + 1} to {number + batch.num_rows} cannot be read "
                    f"({error}); correct or drop the column"
                ) from None
            for record in records:
                number += 1
                fields = {key: _without_nulls(value) for key, value in record.items()}
                yield Row(f"{name}: row {number}", fields, size)


def _without_nulls(value: object) -> object:
    """A column gives each object the keys of all the others, as nulls: a tool's arguments, too."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_without_nulls, value))
    return value
