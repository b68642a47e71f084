"""The peer's transformer blocks: Llama's, and Qwen3-MoE's on grouped matmuls."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Shape(NamedTuple):
    """A model with untied embeddings. With experts, `ffn` is one expert's width."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    experts: int = 0
    top_k: int = 1
    qk_norm: bool = False

    def flops_per_token(self, seq: int) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        block = self.hidden * (attention + self.experts + 3 * self.top_k * self.ffn)
        scores = self.heads * self.head_dim * seq
        return 6 * (self.layers * (block + scores) + self.hidden * self.vocab)


MODELS = {
    "llama-1b": Shape(16, 2048, 32, 8, 64, 8192, 128256),
    "llama-7b-8l": Shape(8, 4096, 32, 32, 128, 11008, 32000),
    "qwen3-30b-a3b-4l": Shape(4, 2048, 32, 4, 128, 768, 151936, experts=128, top_k=8, qk_norm=True),
}


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1).to(x.dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_up = nn.Linear(shape.hidden, 2 * shape.ffn, bias=False)
        self.down = nn.Linear(shape.ffn, shape.hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(swiglu(self.gate_up(x)))


class Permute(torch.autograd.Function):
    """Row i is row order[i] // copies. Autograd's own gradient would add with atomics."""

    @staticmethod
    def forward(
        ctx: torch.autograd.function.BackwardCFunction,
        x: Tensor,
        order: Tensor,
        inverse: Tensor,
        copies: int,
    ) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return x[order // copies]

    @staticmethod
    def backward(
        ctx: torch.autograd.function.BackwardCFunction, grad: Tensor
    ) -> tuple[Tensor, None, None, None]:
        (inverse,) = ctx.saved_tensors
        return grad[inverse].unflatten(0, (-1, ctx.copies)).sum(1), None, None, None


class Experts(nn.Module):
    """Drops no token, and never waits for the host. It has no auxiliary loss, which favours it."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.top_k = shape.top_k
        self.router = nn.Parameter(torch.empty(shape.experts, shape.hidden))
        self.gate_up = nn.Parameter(torch.empty(shape.experts, 2 * shape.ffn, shape.hidden))
        self.down = nn.Parameter(torch.empty(shape.experts, shape.hidden, shape.ffn))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        logits, chosen = F.linear(tokens, self.router).float().topk(self.top_k)
        experts, order = chosen.flatten().sort()
        inverse = order.argsort()
        numbers = torch.arange(len(self.router), device=x.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        rows = Permute.apply(tokens, order, inverse, self.top_k)
        weights = Permute.apply(logits.softmax(-1).view(-1, 1), order, inverse, 1)
        activations = swiglu(F.grouped_mm(rows, self.gate_up.mT, offs=ends)) * weights
        rows = F.grouped_mm(activations.to(x.dtype), self.down.mT, offs=ends)
        return Permute.apply(rows, inverse, order, 1).view(*x.shape[:2], self.top_k, -1).sum(2)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        hidden, self.head_dim = shape.hidden, shape.head_dim
        self.split = (shape.heads, shape.kv_heads, shape.kv_heads)
        self.norm1, self.norm2 = nn.RMSNorm(hidden, 1e-5), nn.RMSNorm(hidden, 1e-5)
        head_norm = nn.RMSNorm if shape.qk_norm else nn.Identity
        self.q_norm, self.k_norm = head_norm(self.head_dim, 1e-5), head_norm(self.head_dim, 1e-5)
        self.qkv = nn.Linear(hidden, sum(self.split) * self.head_dim, bias=False)
        self.out = nn.Linear(shape.heads * self.head_dim, hidden, bias=False)
        self.mlp = Experts(shape) if shape.experts else Mlp(shape)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (-1, self.head_dim)).split(self.split, 2)
        q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))
