"""The rows that compare.py measures, the most important first, and how to time each side."""

import json
import struct
import sys
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launching import PROGRAM, ROOT, launch

DOCUMENT_TOKENS = 512


@dataclass(frozen=True)
class Work:
    model: str
    ranks: int
    micro_batch_size: int
    micro_batches: int
    seq: int = 2048
    steps: int = 6
    precision: str = "bf16"
    flags: tuple[object, ...] = ("--schedule", "auto")

    def plus(self, *flags: object) -> "Work":
        return replace(self, flags=(*self.flags, *flags))

    def in_fp8(self) -> "Work":
        return replace(self, precision="fp8")

    def batch(self) -> list[object]:
        sizes = ["--micro-batch-size", self.micro_batch_size, "--micro-batches", self.micro_batches]
        return ["--model", self.model, *sizes]


@dataclass
class Timer:
    """Gives rates in tokens a second. Each of our runs is made once, and keeps its records."""

    folder: Path
    deadline: float  # on the monotonic clock
    shrink: Callable[[Work], Work] = lambda work: work
    folders: dict[tuple[str, Work], Path] = field(default_factory=dict)

    def launch(self, ranks: int, command: list[object]) -> str:
        return launch(ranks, command, seconds=self.deadline - time.monotonic())

    def records(self, work: Work, command: str = "train") -> Path:
        if (command, work) not in self.folders:
            folder = self.folder / f"{len(self.folders) + 1}-{work.model}-{work.precision}"
            run = self.shrink(work)
            words = [PROGRAM, command, "--output-dir", folder, *run.batch(), *run.flags]
            words += ["--seq-length", run.seq, "--precision", run.precision]
            words += [] if command == "bench" or "--data-path" in run.flags else ["--mock-data"]
            self.launch(run.ranks, [*words, "--train-iters", run.steps])
            self.folders[command, work] = folder
        return self.folders[command, work]

    def summary(self, work: Work) -> dict[str, Any]:
        return dict(json.loads((self.records(work) / "summary.json").read_text()))

    def ours(self, work: Work) -> float:
        return float(self.summary(work)["tokens_per_s"])

    def script(self, ranks: int, name: str, *words: object) -> float:
        lines = self.launch(ranks, [sys.executable, ROOT / "benchmarks" / name, *words])
        results = [json.loads(line) for line in lines.splitlines() if line.startswith("{")]
        return max(float(result["tokens_per_s"]) for result in results)

    def pytorch(self, work: Work, schedule: str = "1f1b") -> float:
        words = [schedule, "--compile", *work.batch(), "--seq", work.seq]
        words += ["--fp8"] if work.precision == "fp8" else []
        return self.script(work.ranks, "torch_pipeline.py", *words)

    def floor(self, work: Work) -> float:
        return self.script(1, "floor.py", "--model", work.model, "--precision", work.precision)

    def best_named(self, work: Work) -> float:
        every = replace(work, steps=3, flags=("--send-recv-overlap=true",))
        results = json.loads((self.records(every, "bench") / "bench.json").read_text())["results"]
        return max(float(one["tokens_per_s"]) for one in results if one["schedule"] != "auto")

    def without_breakdown(self, work: Work) -> float:
        """By each rank's own account, which is an upper bound."""
        ranks = self.summary(work)["ranks"]
        share = max(sum(rank["breakdown_cost_ms"].values()) / rank["step_ms"] for rank in ranks)
        return self.ours(work) / (1 - float(share))

    def monitored(self, work: Work, key: str) -> Work:
        path = self.folder / f"{key}.json"
        path.write_text(json.dumps({key: True, "ops": ["min", "max", "norm", "mean", "nans"]}))
        return work.plus("--monitor", path)

    def packed(self, work: Work) -> Work:
        """On random documents of one length, in Megatron's format."""
        run = self.shrink(work)
        count = run.seq * run.micro_batch_size * run.micro_batches // DOCUMENT_TOKENS + 2
        tokens = array("H", (i * i % 251 for i in range(count * DOCUMENT_TOKENS)))
        index = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1)
        index += array("i", [DOCUMENT_TOKENS] * count).tobytes()
        index += array("q", range(0, 2 * len(tokens), 2 * DOCUMENT_TOKENS)).tobytes()
        (self.folder / "packed.idx").write_bytes(index + array("q", range(count + 1)).tobytes())
        (self.folder / "packed.bin").write_bytes(tokens.tobytes())
        return work.plus("--data-path", self.folder / "packed", "--reset-attention-mask")


@dataclass(frozen=True)
class Row:
    work: Work
    against: str
    other: Callable[[Timer, Work], float]
    target: float | None  # for our rate over the other
    variant: Callable[[Timer, Work], Work] = lambda _timer, work: work  # what we run

    @property
    def needs_pytorch(self) -> bool:
        return self.against in (PYTORCH, FLOOR)


def quoted(work: Work, source: str, rate: int, target: float) -> Row:
    """Against another program's rate on an H100, which is not measured again."""
    return Row(work, f"{source} (quoted)", lambda _timer, _work: rate, target)


def uneven_peer(timer: Timer, work: Work) -> float:
    return timer.pytorch(work, "1f1b:5,5,5,1")


def watching(key: str, target: float) -> Row:
    return Row(NAMED, "no monitor", Timer.ours, target, lambda t, work: t.monitored(work, key))


PYTORCH, FLOOR = "PyTorch", "the floor"
PIPELINE = Work("llama-1b", 4, 1, 16)
WIDE = Work("llama-7b-8l", 4, 1, 16)
ALONE = Work("llama-1b", 1, 4, 8)
LORA = Work("llama-3-8b", 1, 1, 8, 4096, steps=4, flags=("--lora-rank", 16))
LONG = Work("llama-1b", 4, 1, 2, 65536, steps=3, flags=("--schedule=auto", "--sequence-slices=1"))
NAMED = replace(PIPELINE, flags=("--schedule", "zb-h2"))

ROWS = {
    "1b-pipeline-fp8": Row(PIPELINE.in_fp8(), PYTORCH, uneven_peer, 2),
    "1b-pipeline": Row(PIPELINE, PYTORCH, uneven_peer, 1.4),
    "7b-pipeline": Row(WIDE, PYTORCH, Timer.pytorch, 1.4),
    "7b-pipeline-fp8": Row(WIDE.in_fp8(), PYTORCH, Timer.pytorch, 2),
    "1b-alone": Row(ALONE, FLOOR, Timer.floor, 0.92),
    "1b-alone-fp8": Row(ALONE.in_fp8(), PYTORCH, Timer.pytorch, 1.55),
    "gpt2-xl": quoted(Work("gpt2-xl", 1, 8, 8, 1024, steps=4), "llm.c", 47_900, 1.15),
    "qwen": quoted(Work("qwen2.5-1.5b", 1, 16, 32, 1024, steps=2), "llmq", 58_800, 1.1),
    "packed": Row(
        Work("llama-1b", 1, 1, 4, 8192, flags=()), "one document", Timer.ours, 1, Timer.packed
    ),
    "lora": quoted(LORA, "Automodel", 12_473, 1.3),
    "lora-fp8": quoted(LORA.in_fp8(), "Automodel in BF16", 12_473, 2),
    "experts": Row(Work("qwen3-30b-a3b-4l", 1, 1, 16, 4096), PYTORCH, Timer.pytorch, 1.5),
    "slices": Row(
        LONG, "whole samples", Timer.ours, 1.5, lambda _, w: w.plus("--sequence-slices=16")
    ),
    "auto": Row(PIPELINE, "the best named schedule", Timer.best_named, 0.99),
    "breakdown": Row(PIPELINE, "no breakdown", Timer.without_breakdown, 0.995),
    "monitor-gradients": watching("wg_distribution", 0.99),
    "monitor-activations": watching("xy_distribution", 0.95),
    "copy-link-fp8": Row(
        PIPELINE.in_fp8(), "NCCL", Timer.ours, None, lambda _, w: w.plus("--link=copy")
    ),
    "gpt2": quoted(Work("gpt2", 1, 32, 16, 1024), "llm.c", 443_000, 1),
}
