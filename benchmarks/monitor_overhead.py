"""Times `eagerpipe train` without --monitor and with it, watching at every step.

Flags that it does not know go to `train`, as in: monitor_overhead.py --ranks 4 --model llama-1b
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from launching import print_header, print_row, train

ALL_OPS = {"ops": ["min", "max", "norm", "mean", "zeros", "nans"]}
PLAIN = "no --monitor"
# Each monitor file, and the share of a step that it should stay under on a GPU.
WATCHED: dict[str, tuple[dict[str, object], str]] = {
    "nothing": ({}, ""),
    "all weight gradients": ({"wg_distribution": True}, "1%"),
    "every layer's activations and their gradients": ({"xy_distribution": True}, "5%"),
    "those and the tensors inside layers": ({"all_xy": True}, "5%"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each kind, taking turns")
    args, given = parser.parse_known_args()
    flags = [
        *("--model", "llama-1b", "--mock-data", "--seq-length", 2048),
        *("--micro-batches", 16, "--train-iters", 12, *given),
    ]

    times: dict[str, list[float]] = {name: [] for name in (PLAIN, *WATCHED)}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "watch.json")
        for _ in range(args.rounds):
            summary = train(args.ranks, flags)[0]
            times[PLAIN].append(summary["step_ms"])
            for name, (keys, _budget) in WATCHED.items():
                file.write_text(json.dumps(keys | ALL_OPS))
                times[name].append(train(args.ranks, [*flags, "--monitor", file])[0]["step_ms"])

    print(f"{args.ranks} x {summary['ranks'][0]['device']}, medians of {args.rounds} runs\n")
    print_header("watching", "step ms", "spread ms", "overhead", "budget on a GPU")
    for name, runs in times.items():
        median = statistics.median(runs)
        print_row(
            *(name, f"{median:.1f}", f"{max(runs) - min(runs):.1f}"),
            f"{median / statistics.median(times[PLAIN]) - 1:+.1%}",
            WATCHED.get(name, ({}, ""))[1],
        )


if __name__ == "__main__":
    main()
