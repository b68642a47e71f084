"""Encodes batches on every core, in order, with only a few in memory."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain

from .encoder import Encoded, Encoder
from .errors import InputError
from .rows import Row

BATCH_CHARACTERS = 1 << 18
ROW_CHARACTERS = 32  # what a row costs beside its text

_encoder: Encoder  # in a worker


def _in_batches(rows: Iterable[Row]) -> Iterator[list[Row] | InputError]:
    """A reader's error takes its turn, so that the first mistake in the input is the one told."""
    batch, characters = [], 0
    try:
        for row in rows:
            batch.append(row)
            characters += row.size + ROW_CHARACTERS
            if characters >= BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
    except InputError as error:
        yield batch
        yield error
    else:
        yield batch


def _start_worker(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops them, and cleans up
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode(encoder: Encoder, batch: list[Row] | InputError) -> Encoded:
    if isinstance(batch, InputError):
        raise batch
    return encoder.encode(batch)


def _encode_in_worker(batch: list[Row] | InputError) -> Encoded:
    return _encode(_encoder, batch)


def encode_all(
    encoder: Encoder, rows: Iterable[Row], workers: int
) -> Generator[Encoded, None, None]:
    batches = _in_batches(rows)
    yield _encode(encoder, next(batches))  # small input needs no workers
    if (second := next(batches, None)) is None:
        return
    if workers == 1:
        yield from (_encode(encoder, batch) for batch in chain([second], batches))
        return
    # Forked workers share the tokenizer's memory, and need not import transformers again.
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), _start_worker, (encoder,)
    )
    pending: deque[Future[Encoded]] = deque()
    try:
        for batch in chain([second], batches):
            pending.append(pool.submit(_encode_in_worker, batch))
            if len(pending) > 3 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise InputError(
            "a worker was killed, perhaps for lack of memory; try fewer with --workers"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
