"""The floor: a training step's matmuls and attention alone, with nothing between them.

Prints one JSON line for each model and precision.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_blocks import MODELS, Shape

SEQ, BATCH = 2048, 4
TOKENS = SEQ * BATCH
ATTENTION_REPEATS = 50
# Whether the blocks, and the head, multiply in FP8.
PRECISIONS = {
    "bf16": (False, False),
    "fp8 blocks": (True, False),
    "fp8 blocks and head": (True, True),
}

Call = Callable[[], object]


def matmul(m: int, n: int, k: int, fp8: bool) -> Call:
    a, b = torch.randn(m, k), torch.randn(n, k)
    if not fp8:
        return lambda: a @ b.T
    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    one = torch.ones((), dtype=torch.float32)
    return lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)


def linear(n: int, k: int, fp8: bool) -> list[Call]:
    """A layer's output, input gradient and weight gradient."""
    return [matmul(*shape, fp8) for shape in ((TOKENS, n, k), (TOKENS, k, n), (n, k, TOKENS))]


def attention(heads: int, kv_heads: int, dim: int) -> Call:
    q, k, v = (
        torch.randn(BATCH, SEQ, count, dim).transpose(1, 2).requires_grad_()
        for count in (heads, kv_heads, kv_heads)
    )
    grad = torch.randn_like(q)
    return lambda: torch.autograd.grad(
        F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), (q, k, v), grad
    )


def sustained_seconds(calls: list[Call], duration: float) -> float:
    for _ in range(2):  # the first pass warms up and brings the card to its power limit
        start, rounds = time.perf_counter(), 0
        while time.perf_counter() - start < duration:
            for call in calls:
                call()
            torch.cuda.synchronize()
            rounds += 1
    return (time.perf_counter() - start) / rounds


def measure(name: str, shape: Shape, precisions: list[str]) -> None:
    layers, hidden, heads, kv_heads, dim, ffn, vocab, *_ = shape
    attend = attention(heads, kv_heads, dim)
    attention_ms = 1e3 * sustained_seconds([attend] * ATTENTION_REPEATS, 0.3) / ATTENTION_REPEATS
    qkv = hidden + 2 * kv_heads * dim
    matrices = ((qkv, hidden), (hidden, hidden), (2 * ffn, hidden), (hidden, ffn))
    for label in precisions:
        fp8_blocks, fp8_head = PRECISIONS[label]
        if fp8_blocks and torch.cuda.get_device_capability() < (8, 9):
            print(name, label, "not measured: this GPU has no FP8", file=sys.stderr)
            continue
        block = [call for matrix in matrices for call in linear(*matrix, fp8_blocks)] + [attend]
        seconds = sustained_seconds(block * layers + linear(vocab, hidden, fp8_head), 1.5)
        result = {"model": name, "precision": label, "tokens_per_s": round(TOKENS / seconds)}
        print(json.dumps(result | {"attention_ms_a_layer": round(attention_ms, 2)}), flush=True)


def main() -> None:
    dense = [name for name, shape in MODELS.items() if not shape.experts]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=dense, default=dense)
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("floor: PyTorch finds no CUDA GPU")
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.bfloat16)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for name in args.model:
            measure(name, MODELS[name], args.precision)


if __name__ == "__main__":
    main()
