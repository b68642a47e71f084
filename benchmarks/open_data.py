"""Times a whole one-step run on a sparse data set of 100 GB, beside one on random tokens.

The difference is what opening the data and reading a shuffled step cost. Each run gets new files,
whose pages are not yet in memory.
"""

import argparse
import os
import statistics
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

PROGRAM = Path(__file__).resolve().parents[1] / "build" / "eagerpipe"
TOKENS = 50_000_000_000  # of two bytes each
DOCUMENT_TOKENS = 1_000
SHARD_TOKENS = 100_000_000


def write_sparse(path: Path, size: int, pieces: dict[int, bytes]) -> None:
    """`pieces` are by offset; the rest reads as zeros."""
    with path.open("wb") as file:
        file.truncate(size)
        for offset, data in pieces.items():
            os.pwrite(file.fileno(), data, offset)


def random_tokens(_folder: Path) -> list[str]:
    return ["--mock-data"]


def megatron(folder: Path) -> list[str]:
    """The index has its full size, and of its entries the last, which opening checks."""
    count = TOKENS // DOCUMENT_TOKENS
    pieces = {
        0: struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1),
        34 + 4 * (count - 1): struct.pack("<i", DOCUMENT_TOKENS),
        34 + 12 * count - 8: struct.pack("<q", 2 * (TOKENS - DOCUMENT_TOKENS)),
    }
    write_sparse(folder / "data.idx", 34 + 20 * count + 8, pieces)
    write_sparse(folder / "data.bin", 2 * TOKENS, {})
    return ["--data-path", "data"]


def nanogpt(folder: Path) -> list[str]:
    write_sparse(folder / "train.bin", 2 * TOKENS, {})
    return ["--data-path", "train.bin", "--data-format", "nanogpt"]


def llmc_shards(folder: Path) -> list[str]:
    header = {0: struct.pack("<3i", 20240520, 1, SHARD_TOKENS)}
    for shard in range(TOKENS // SHARD_TOKENS):
        write_sparse(folder / f"train_{shard:06}.bin", 1024 + 2 * SHARD_TOKENS, header)
    return ["--data-path", "train_*.bin"]


def time_run(make_data: Callable[[Path], list[str]], parent: Path | None) -> float:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        flags = ["--model", "tiny", "--device", "cpu", "--seq-length", "8", "--train-iters", "1"]
        flags += ["--micro-batches", "4", *make_data(Path(folder))]
        start = time.perf_counter()
        subprocess.run(
            [PROGRAM, "train", *flags], cwd=folder, check=True, stdout=subprocess.DEVNULL
        )
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="on the file system to measure")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    print(f"{'data':14}{'median s':>10}{'slowest s':>11}")
    for make_data in (random_tokens, megatron, nanogpt, llmc_shards):
        seconds = [time_run(make_data, args.folder) for _ in range(args.runs)]
        print(f"{make_data.__name__:14}{statistics.median(seconds):10.2f}{max(seconds):11.2f}")


if __name__ == "__main__":
    main()
