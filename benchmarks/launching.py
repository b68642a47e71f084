"""Runs eagerpipe and its peers as a user would, and formats what they report."""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = ROOT / "build" / "eagerpipe"
TIMED_OUT = (124, -9)  # as `timeout` ends, by its first signal and by its second


class Failure(SystemExit):
    """A command failed or ran out of time. Uncaught, it ends the script with its message."""


def launch(
    ranks: int,
    command: Sequence[object],
    env: Mapping[str, str] | None = None,
    seconds: float | None = None,
) -> str:
    """What the command prints. Ranks share a GPU if there are too few."""
    words = [str(word) for word in (ROOT / "launch" / "ranks", ranks, *command)]
    limit = [] if seconds is None else ["timeout", "--kill-after=5", f"{max(seconds, 1):.0f}"]
    done = subprocess.run(
        limit + words, capture_output=True, text=True, env=os.environ | dict(env or {}), check=False
    )
    if done.returncode != 0:
        why = "ran out of time" if limit and done.returncode in TIMED_OUT else "failed"
        raise Failure(f"{' '.join(words)} {why}:\n{done.stderr[-3000:]}")
    return done.stdout


def bench(ranks: int, flags: Sequence[object], env: Mapping[str, str] | None = None) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        launch(ranks, [PROGRAM, "bench", "--output-dir", folder, *flags], env)
        return list(json.loads(Path(folder, "bench.json").read_text())["results"])


def train(ranks: int, flags: Sequence[object]) -> tuple[Any, list[Any]]:
    """The run's summary, and its metrics."""
    with tempfile.TemporaryDirectory() as folder:
        launch(ranks, [PROGRAM, "train", "--output-dir", folder, *flags])
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
        summary = json.loads(Path(folder, "summary.json").read_text())
    return summary, [json.loads(line) for line in lines]


def print_row(*cells: object) -> None:
    """A row of a Markdown table."""
    print("|", " | ".join(str(cell) for cell in cells), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))
