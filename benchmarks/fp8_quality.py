"""Trains one model from one seed in BF16 and in FP8, and compares the held-out losses.

Flags go to `eagerpipe train`, as in: fp8_quality.py --model smollm2-135m --data-path tokens
"""

import sys

from launching import print_header, print_row, train

DEFAULTS = "--train-iters 1000 --split 98,2 --lr 1e-3 --lr-warmup-iters 100 --eval-iters 20"


def main() -> None:
    print_header("precision", "held-out loss", "against BF16", "tokens/s")
    losses = []
    for precision in ("bf16", "fp8"):
        summary, metrics = train(1, [*DEFAULTS.split(), *sys.argv[1:], "--precision", precision])
        losses.append(metrics[-1]["val_loss"])
        change = f"{losses[-1] / losses[0] - 1:+.2%}"
        print_row(precision, f"{losses[-1]:.4f}", change, f"{summary['tokens_per_s']:,.0f}")


if __name__ == "__main__":
    main()
