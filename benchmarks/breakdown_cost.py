"""What the always-on breakdown costs a step, as each rank accounts for it in summary.json.

Flags that it does not know go to `train`, as in: breakdown_cost.py --ranks 2 --model tiny

The total is an upper bound: it counts the host's work beside the update, which a device with a
long enough update never waits for, and prices each timing event as if the stream were idle.
"""

import argparse

from launching import print_header, print_row, train

TARGET = 0.005
DEFAULT_FLAGS = ("--model", "llama-1b", "--mock-data", "--train-iters", 30)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--ranks", type=int, default=4)
    arguments, flags = parser.parse_known_args()
    summary, _ = train(arguments.ranks, [*DEFAULT_FLAGS, *flags])
    print_header("Rank", "Device", "Step ms", "Between steps", "Beside update", "Events", "Total")
    shares = []
    for rank in summary["ranks"]:
        cost = rank["breakdown_cost_ms"]
        shares.append(sum(cost.values()) / rank["step_ms"])
        parts = [f"{cost[key]:.3f} ms" for key in ("between_steps", "beside_update", "events")]
        print_row(
            rank["rank"], rank["device"], f"{rank['step_ms']:.1f}", *parts, f"{shares[-1]:.3%}"
        )
    print(f"\nAt most {max(shares):.3%} of a step; the target on a GPU is {TARGET:.1%}.")


if __name__ == "__main__":
    main()
