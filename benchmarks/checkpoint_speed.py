"""Times a checkpoint's save and load against a plain copy, write and read of as many bytes.

Flags that it does not know go to `eagerpipe train`, which runs as one rank.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

PROGRAM = Path(__file__).resolve().parents[1] / "build" / "eagerpipe"
TRAINING = ["--model", "smollm2-135m", "--mock-data", "--seq-length", "8", "--micro-batches", "1"]
PIECE_BYTES = 16 << 20


def train(folder: Path, flags: list[str]) -> tuple[str, int]:
    """What a run prints, and its peak resident bytes."""
    line = [str(PROGRAM), "train", *TRAINING, "--train-iters", "1", "--output-dir", "out", *flags]
    with subprocess.Popen(line, cwd=folder, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout is not None
        printed = job.stdout.read()
        _, status, usage = os.wait4(job.pid, 0)
    if status != 0:
        raise SystemExit(f"{' '.join(line)} failed")
    return printed, usage.ru_maxrss * 1024


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def drop_from_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_seconds(path: Path, size: int) -> dict[str, float]:
    source = memoryview(os.urandom(PIECE_BYTES) * (size // PIECE_BYTES + 1))[:size]
    target = memoryview(bytearray(source))

    def copy() -> None:
        target[:] = source

    def write() -> None:
        with path.open("wb") as file:
            file.write(source)
            file.flush()
            os.fsync(file.fileno())

    def read() -> None:
        with path.open("rb", buffering=0) as file:
            while file.readinto(target[:PIECE_BYTES]):
                pass

    times = {"copy": seconds(copy), "write": seconds(write)}
    drop_from_cache(path)
    return times | {"read": seconds(read)}


def measure(folder: Path, flags: list[str]) -> dict[str, float]:
    _, plain_peak = train(folder, flags)
    _, saving_peak = train(folder, [*flags, "--save", "saved"])
    (save,) = json.loads((folder / "out" / "summary.json").read_text())["saves"]
    (state,) = folder.glob("saved/*/state-*")
    drop_from_cache(state)
    printed, loading_peak = train(folder, [*flags, "--save", "saved", "--load", "saved"])
    (load_seconds,) = re.findall(r"read in ([\d.]+) s", printed)
    size = state.stat().st_size
    with ProcessPoolExecutor(1) as other:  # a run would inherit this process's peak memory
        plain = other.submit(plain_seconds, folder / "plain", size).result()
    return {
        "state, GB": size / 1e9,
        "pause in training, ms": save["copy_ms"] + save["waited_ms"],
        "  a plain copy on the host, ms": plain["copy"] * 1e3,
        "save, GB/s": size / save["write_ms"] / 1e6,
        "  a plain write and fsync, GB/s": size / plain["write"] / 1e9,
        "load from the disk, GB/s": size / float(load_seconds) / 1e9,
        "  a plain read, GB/s": size / plain["read"] / 1e9,
        "more host memory to save, GB": (saving_peak - plain_peak) / 1e9,
        "more host memory to load and save, GB": (loading_peak - plain_peak) / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, flags = parser.parse_known_args()
    rounds = []
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            rounds.append(measure(Path(folder), flags))
    print(f"{'':40}{'median':>8}{'least':>8}{'most':>8}")
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(f"{name:40}{statistics.median(values):8.2f}{min(values):8.2f}{max(values):8.2f}")


if __name__ == "__main__":
    main()
