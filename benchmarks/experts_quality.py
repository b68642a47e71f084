"""Trains a small dense model, and mixtures of experts of its active size, on a text as bytes.

Flags go to `eagerpipe train`, as in: experts_quality.py --data-path text.txt
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from launching import print_header, print_row, train

DEFAULTS = (
    "--seq-length 64 --micro-batch-size 32 --micro-batches 1 --train-iters 2000 --split 99,1 "
    "--lr 5e-3 --lr-warmup-iters 50"
)
DENSE: dict[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "intermediate_size": 134,  # two experts and a router
}
EXPERTS = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}
BIASED = DENSE | {
    "model_type": "glm4_moe",
    "use_qk_norm": True,
    "partial_rotary_factor": 1.0,
    "first_k_dense_replace": 0,
    "n_routed_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 42,  # with the shared expert, three are active
}
CASES: dict[str, tuple[dict[str, Any], list[str]]] = {
    "dense": (DENSE, []),
    "2 of 16 experts, auxiliary loss": (EXPERTS, []),
    "the same, not balanced": (EXPERTS, ["--moe-aux-loss-coeff=0"]),
    "2 of 16 and a shared one, router bias": (BIASED, []),
}


def main() -> None:
    print_header("model", "held-out loss", "busiest expert over the mean", "least busy")
    for name, (config, flags) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "config.json")
            path.write_text(json.dumps(config))
            _, metrics = train(1, ["--model", path, *DEFAULTS.split(), *flags, *sys.argv[1:]])
        loads = metrics[-1].get("expert_load", {}).values()
        shares = [count * len(counts) / sum(counts) for counts in loads for count in counts]
        extremes = [f"{extreme(shares):.2f}" if shares else "" for extreme in (max, min)]
        print_row(name, f"{metrics[-1]['val_loss']:.4f}", *extremes)


if __name__ == "__main__":
    main()
