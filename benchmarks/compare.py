"""Reruns the table of docs/performance.md: eagerpipe beside PyTorch, on the same model and batch.

Run it with a Python that has PyTorch, and torchao for the FP8 rows. Rates are tokens a second, over
whole steps of `eagerpipe train`.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from launching import ROOT, launch, print_header, print_row, train


@dataclass(frozen=True)
class Work:
    model: str
    ranks: int
    micro_batch_size: int
    micro_batches: int
    seq: int = 2048
    peer_schedules: tuple[str, ...] = ()  # its best so far; none if the peer lacks the model
    precisions: tuple[str, ...] = ("bf16", "fp8")
    steps: int = 6


WORKS = {
    "1b-pipeline": Work("llama-1b", 4, 1, 16, peer_schedules=("1f1b:5,5,5,1",)),
    "7b-pipeline": Work("llama-7b-8l", 4, 1, 16, peer_schedules=("1f1b",)),
    "1b-alone": Work("llama-1b", 1, 4, 8, peer_schedules=("1f1b",)),
    "experts": Work("qwen3-30b-a3b-4l", 1, 1, 16, 4096, ("1f1b",), precisions=("bf16",)),
    "gpt2": Work("gpt2", 1, 32, 16, 1024, precisions=("bf16",)),
    "gpt2-xl": Work("gpt2-xl", 1, 8, 8, 1024, precisions=("bf16",), steps=4),
    "qwen": Work("qwen2.5-1.5b", 1, 16, 32, 1024, steps=2),
}


def shared_flags(work: Work) -> list[object]:
    sizes = ["--micro-batch-size", work.micro_batch_size, "--micro-batches", work.micro_batches]
    return ["--model", work.model, *sizes]


def our_rate(work: Work, precision: str, link: str) -> float:
    flags = [*shared_flags(work), "--seq-length", work.seq, "--mock-data", "--link", link]
    flags += ["--precision", precision, "--train-iters", work.steps]
    summary, _ = train(work.ranks, [*flags, "--schedule", "auto"])
    return float(summary["tokens_per_s"])


def peer_rate(work: Work, precision: str) -> float:
    command = [sys.executable, ROOT / "benchmarks" / "torch_pipeline.py", *work.peer_schedules]
    command += ["--compile", *(["--fp8"] if precision == "fp8" else [])]
    lines = launch(work.ranks, [*command, *shared_flags(work), "--seq", work.seq]).splitlines()
    return max(float(json.loads(line)["tokens_per_s"]) for line in lines if line.startswith("{"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--json", type=Path, help="also write the rows into this file")
    args = parser.parse_args()

    rows = []
    print_header("work", "precision", "eagerpipe", "PyTorch", "ratio", "eagerpipe, --link copy")
    for name in args.only:
        work = WORKS[name]
        for precision in work.precisions:
            ours = our_rate(work, precision, "nccl")
            peer = peer_rate(work, precision) if work.peer_schedules else None
            copy = our_rate(work, precision, "copy") if work.ranks > 1 else None
            rates = {"eagerpipe": ours, "pytorch": peer, "eagerpipe_copy_link": copy}
            rows.append({"work": name, "precision": precision, **rates})
            shown = [f"{rate:,.0f}" if rate else "" for rate in rates.values()]
            print_row(name, precision, *shown[:2], f"{ours / peer:.2f}" if peer else "", shown[2])
            if args.json:
                args.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
