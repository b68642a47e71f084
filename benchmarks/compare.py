"""Measures the speed table: eagerpipe beside its peers, over whole steps of `eagerpipe train`.

Run it on a GPU, with a Python that has PyTorch, and torchao for the FP8 rows. Rates are tokens a
second. Rows go in order of importance until the time is up, and one that fails does not stop the
rest. Each is printed and added to rows.jsonl as it ends, beside the records of its runs.
"""

import argparse
import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from launching import Failure, print_header, print_row
from speed_table import ROWS, Row, Timer, Work

LEAST_SECONDS = 5  # that a run takes


def rehearsed(work: Work) -> Work:
    small = replace(work, model="tiny", ranks=min(work.ranks, 2), seq=32, steps=3)
    return replace(small, micro_batch_size=1, micro_batches=2).plus("--device=cpu", "--link=mpi")


def profile_of(summary: dict[str, Any]) -> dict[str, float]:
    """Each part's share of a step, over all ranks."""
    ranks = summary["ranks"]
    total = sum(rank["step_ms"] for rank in ranks)
    parts = {
        part: sum(rank["compute_parts_ms"][part] for rank in ranks)
        for part in ranks[0]["compute_parts_ms"]
    }
    for part in ("exposed_comm", "idle"):
        parts[part] = sum(rank[f"{part}_ms"] for rank in ranks)
    return {part: round(ms / total, 4) for part, ms in parts.items() if ms > 0}


def measure(timer: Timer, row: Row, rehearses: bool) -> dict[str, Any]:
    """Our side is kept even if the other fails."""
    result: dict[str, Any] = {"against": row.against, "target": row.target}
    try:
        work = row.variant(timer, row.work)
        result |= {"eagerpipe": timer.ours(work), "records": str(timer.records(work))}
        result["profile"] = profile_of(timer.summary(work))
        if not (rehearses and row.needs_pytorch):
            result["other"] = row.other(timer, row.work)
            result["ratio"] = result["eagerpipe"] / result["other"]
    except Failure as failure:
        result["error"] = str(failure)
        print(failure, file=sys.stderr)
    return result


def show(name: str, result: dict[str, Any]) -> None:
    def cell(key: str, form: str) -> str:
        return "" if result.get(key) is None else format(result[key], form)

    profile = ", ".join(f"{part} {share:.0%}" for part, share in result.get("profile", {}).items())
    ratio = "failed" if "error" in result else cell("ratio", ".3f")
    rates = (cell("eagerpipe", ",.0f"), result["against"], cell("other", ",.0f"))
    print_row(name, *rates, ratio, cell("target", "g"), profile)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    add("--minutes", type=float, default=8, help="the most that it takes (default: 8)")
    add("--output-dir", type=Path, default=Path("runs", time.strftime("compare-%Y%m%d-%H%M%S")))
    add(
        "--rehearse",
        action="store_true",
        help="try the rows on a tiny model on the CPU, without PyTorch",
    )
    args = parser.parse_args()

    args.output_dir.mkdir(parents=True, exist_ok=True)
    timer = Timer(args.output_dir, time.monotonic() + 60 * args.minutes)
    if args.rehearse:
        timer.shrink = rehearsed
    print_header("Row", "eagerpipe", "Against", "Its rate", "Ratio", "Target", "Our step")
    missing = []
    for name in args.only:
        if timer.deadline - time.monotonic() < LEAST_SECONDS:
            missing.append(name)
            continue
        result = measure(timer, ROWS[name], args.rehearse)
        with (args.output_dir / "rows.jsonl").open("a") as file:
            print(json.dumps({"row": name, **result}), file=file)
        show(name, result)
        missing += [name] if "error" in result else []
    print(f"\nThe rows, and a report.html for each run, are in {args.output_dir}")
    if missing:
        sys.exit(f"For those that failed or had no time, add: --only {' '.join(missing)}")


if __name__ == "__main__":
    main()
