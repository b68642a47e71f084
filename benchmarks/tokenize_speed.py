"""Times launch/tokenize from start to exit, on text and conversations made from Python's own files.

Memory is the peak of all its processes together, with shared pages counted once.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[1] / "launch" / "tokenize_text.py"


def paragraphs() -> Iterator[str]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return cycle(part for file in files for part in file.read_text("utf-8").split("\n\n") if part)


def exchanges(source: Iterator[str], count: int) -> str:
    messages = [{"role": role, "content": next(source)} for role in ("user", "assistant") * count]
    return json.dumps({"messages": messages}) + "\n"


def text() -> Iterator[str]:
    source = paragraphs()
    while True:
        yield json.dumps({"text": "\n\n".join(next(source) for _ in range(10))}) + "\n"


def chat() -> Iterator[str]:
    source = paragraphs()
    for count in cycle((1, 2, 3, 4)):
        yield exchanges(source, count)


def chinese() -> Iterator[str]:
    """One document with no space in it."""
    rng, letters = random.Random(0), [chr(0x4E00 + offset) for offset in range(3000)]
    while True:
        yield "".join(rng.choices(letters, k=200)) + "\N{IDEOGRAPHIC FULL STOP}\n\n"


def one_conversation() -> Iterator[str]:
    yield exchanges(paragraphs(), 2000)


CASES: dict[str, Callable[[], Iterator[str]]] = {
    "text.jsonl": text,
    "chat.jsonl": chat,
    "chinese.txt": chinese,
    "one_conversation.jsonl": one_conversation,
}


def megabytes_of(pid: int) -> float:
    with suppress(OSError, IndexError):  # it may have ended
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        own = Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]
        return int(own) / 1024 + sum(megabytes_of(int(child)) for child in children)
    return 0


def measure(command: list[str]) -> tuple[float, float, float]:
    """Seconds, CPU seconds and megabytes."""
    start, before, peak = time.perf_counter(), os.times(), 0.0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, megabytes_of(process.pid))
            time.sleep(0.2)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4]), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=int, default=40)
    parser.add_argument("--script", type=Path, default=SCRIPT, help="to time another version")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    print(f"{'input':24}{'tokens':>12}{'s':>7}{'CPU s':>7}{'M tokens/s':>12}{'MB':>7}")
    for name in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, name).open("wb") as file:
                for line in CASES[name]():
                    file.write(line.encode())
                    if file.tell() >= args.megabytes * 10**6:
                        break
            flags = ["--model", args.model, "--output", f"{folder}/out", f"{folder}/{name}"]
            seconds, cpu, memory = measure([sys.executable, str(args.script), *flags])
            tokens = json.loads(Path(folder, "out.meta.json").read_text())["tokens"]
        rate = tokens / seconds / 1e6
        print(f"{name:24}{tokens:12,}{seconds:7.1f}{cpu:7.1f}{rate:12.2f}{memory:7.0f}", flush=True)


if __name__ == "__main__":
    main()
