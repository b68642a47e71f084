"""Times one long sample a step on a pipeline, whole and in slices, beside the simulator's time.

Flags that it does not know go to `bench`. On four GPUs, try:
long_context.py --ranks 4 --model llama-1b --seq-length 65536 --micro-batches 2 --slices 1 16 32
"""

import argparse

from launching import bench, print_header, print_row

DEFAULT_FLAGS = (
    *("--model", "smollm2-135m", "--seq-length", 2048, "--micro-batches", 1),
    *("--schedule", "auto", "--send-recv-overlap=true", "--train-iters", 3),
)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--slices", type=int, nargs="+", default=[1, 4, 8])
    arguments, flags = parser.parse_known_args()
    print_header("Slices", "Tokens/s", "Over the first", "Step ms", "Predicted ms", "Error")
    rates = []
    for slices in arguments.slices:
        (result,) = bench(arguments.ranks, [*DEFAULT_FLAGS, *flags, "--sequence-slices", slices])
        rates.append(result["tokens_per_s"])
        step, predicted = result["step_ms"], result["predicted_ms"]
        times = (f"{step:,.0f}", f"{predicted:,.0f}", f"{predicted / step - 1:+.1%}")
        print_row(slices, f"{rates[-1]:,.0f}", f"{rates[-1] / rates[0]:.2f}", *times)


if __name__ == "__main__":
    main()
