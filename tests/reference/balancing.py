"""Megatron-LM's auxiliary loss and router bias, on the routers of a transformers model."""

import torch
from torch import Tensor, nn

PADDING = -2  # as a target


class Balancer:
    def __init__(self, model: nn.Module, micro_batches: int) -> None:
        self.micro_batches = micro_batches
        self.routers = [m for m in model.modules() if type(m).__name__.endswith("Router")]
        self.outputs: dict[nn.Module, list[tuple[Tensor, ...]]] = {r: [] for r in self.routers}
        for router in self.routers:
            router.register_forward_hook(lambda r, _, output: self.outputs[r].append(output))

    def measure(self, targets: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The loss and each layer's counts, of the forward passes since the last call."""
        is_real = (targets != PADDING).view(self.micro_batches, -1)
        loss, loads = torch.zeros(()), []
        for router, outputs in self.outputs.items():
            logits, _, chosen = (
                torch.cat(parts).unflatten(0, is_real.shape) for parts in zip(*outputs, strict=True)
            )
            outputs.clear()
            scores = logits.sigmoid() if has_bias(router) else logits.softmax(-1)
            probabilities = scores / scores.sum(-1, keepdim=True)
            experts = logits.shape[-1]
            for batch, real in enumerate(is_real):
                counts = chosen[batch, real].flatten().bincount(minlength=experts)
                mean = probabilities[batch, real].mean(0)
                loss = loss + experts * (counts / counts.sum() * mean).sum() / self.micro_batches
            loads.append(chosen[is_real].flatten().bincount(minlength=experts))
        return loss, loads

    def update_biases(self, loads: list[Tensor], rate: float) -> None:
        for router, counts in zip(self.routers, loads, strict=True):
            if has_bias(router):
                router.e_score_correction_bias += rate * (counts.double().mean() - counts).sign()


def has_bias(router: nn.Module) -> bool:
    return hasattr(router, "e_score_correction_bias")
