"""The peer: training on torch.distributed.pipelining, set up to be as fast as PyTorch gets.

One process per stage, on one host: launch/ranks 4 python benchmarks/torch_pipeline.py 1f1b:5,5,5,1
BF16 compute, FP32 master weights and Adam state, gradient clipping, cuDNN attention, per-block
torch.compile. Gradients accumulate in BF16, which is less work than FP32 accumulation and so
favours the peer. Prints one JSON line per schedule.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch._functorch.config
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining as pp
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_blocks import MODELS, Block

# Each schedule's class, and its stages per rank.
SCHEDULES = {
    "gpipe": (pp.ScheduleGPipe, 1),
    "1f1b": (pp.Schedule1F1B, 1),
    "interleaved": (pp.ScheduleInterleaved1F1B, 2),
    "zero-bubble": (pp.ScheduleInterleavedZeroBubble, 2),
}
WARMUP_STEPS = 2


class UsageError(Exception):
    """A mistake in the command, found by every rank and reported by the first."""


@dataclass(frozen=True)
class Layout:
    spec: str
    schedule: str
    layers_per_stage: list[int]


class Stage(nn.Module):
    def __init__(self, args: argparse.Namespace, layers: int, first: bool, last: bool) -> None:
        super().__init__()
        shape = MODELS[args.model]
        hidden, vocab = shape.hidden, shape.vocab
        self.embed = nn.Embedding(vocab, hidden) if first else nn.Identity()
        self.blocks = nn.ModuleList(Block(shape) for _ in range(layers))
        self.head = (
            nn.Sequential(nn.RMSNorm(hidden, 1e-5), nn.Linear(hidden, vocab, bias=False))
            if last
            else nn.Identity()
        )
        for weight in (p for p in self.parameters() if p.dim() >= 2):
            nn.init.normal_(weight, std=0.02)
        self.bfloat16()
        half = shape.head_dim // 2
        angle = torch.outer(torch.arange(args.seq), 5e5 ** (-torch.arange(half) / half))[:, None]
        self.cos, self.sin = angle.cos(), angle.sin()
        if args.fp8:
            from torchao.float8 import convert_to_float8_training

            convert_to_float8_training(self.blocks)
        for block in self.blocks if args.compile else ():
            block.compile()

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.head(x)


class MasterAdamW:
    """AdamW on FP32 copies of BF16 weights, clipped by the norm over all ranks."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights
        self.masters = [p.detach().float() for p in weights]
        self.adam = torch.optim.AdamW(self.masters, 3e-4, fused=True)

    def step(self) -> None:
        for master, weight in zip(self.masters, self.weights, strict=True):
            master.grad, weight.grad = weight.grad.float(), None
        square = nn.utils.get_total_norm([m.grad for m in self.masters]) ** 2
        dist.all_reduce(square)
        nn.utils.clip_grads_with_norm_(self.masters, 1.0, square.sqrt())
        self.adam.step()
        self.adam.zero_grad()
        with torch.no_grad():
            torch._foreach_copy_(self.weights, self.masters)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def make_passes(
    args: argparse.Namespace, layout: Layout, stages: dict[int, Stage]
) -> Callable[[Tensor, Tensor], None]:
    """Returns the function that runs a step's forward and backward passes."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    loss = torch.compile(cross_entropy) if args.compile else cross_entropy

    def accumulate(x: Tensor, y: Tensor) -> None:
        for a, b in zip(x.chunk(args.micro_batches), y.chunk(args.micro_batches), strict=True):
            (loss(stages[0](a), b) / args.micro_batches).backward()

    if ranks == 1:
        return accumulate

    kind, chunks = SCHEDULES[layout.schedule]
    device = torch.device("cuda", torch.cuda.current_device())
    wrapped = [pp.PipelineStage(stage, i, ranks * chunks, device) for i, stage in stages.items()]
    schedule = kind(wrapped if chunks > 1 else wrapped[0], args.micro_batches, loss_fn=loss)

    def pipeline(x: Tensor, y: Tensor) -> None:
        inputs = [x] if rank == 0 else []
        schedule.step(*inputs, target=y if rank == ranks - 1 else None, return_outputs=False)

    return pipeline


def time_steps(args: argparse.Namespace, layout: Layout) -> list[float]:
    sizes = layout.layers_per_stage
    mine = range(dist.get_rank(), len(sizes), dist.get_world_size())
    stages = {i: Stage(args, sizes[i], i == 0, i == len(sizes) - 1) for i in mine}
    optimizer = MasterAdamW([p for stage in stages.values() for p in stage.parameters()])
    run_passes = make_passes(args, layout, stages)

    torch.cuda.reset_peak_memory_stats()
    samples, seconds = args.micro_batch_size * args.micro_batches, []
    for _ in range(WARMUP_STEPS + args.steps):
        tokens = torch.randint(MODELS[args.model].vocab, (samples, args.seq + 1))
        x, y = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
        torch.cuda.synchronize()
        start = time.perf_counter()
        run_passes(x, y)
        optimizer.step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return seconds


def measure(args: argparse.Namespace, layout: Layout) -> dict[str, object]:
    seconds = time_steps(args, layout)
    peak_gib = torch.cuda.max_memory_allocated() / 2**30
    worst = torch.tensor([statistics.median(seconds[WARMUP_STEPS:]), peak_gib])
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    rate = args.micro_batch_size * args.micro_batches * args.seq / worst[0].item()
    return {
        "model": args.model,
        "ranks": dist.get_world_size(),
        "schedule": layout.spec,
        "compile": args.compile,
        "fp8": args.fp8,
        "tokens_per_s": round(rate),
        "tflops": round(rate * MODELS[args.model].flops_per_token(args.seq) / 1e12),
        "peak_gib": round(worst[1].item(), 1),
        "first_step_s": round(seconds[0], 1),
    }


def parse_layout(spec: str, layers: int, ranks: int) -> Layout:
    name, _, split = spec.partition(":")
    if name not in SCHEDULES:
        raise UsageError(f"unknown schedule {name!r}; choose from {', '.join(SCHEDULES)}")
    stages = ranks * SCHEDULES[name][1]
    if ranks == 1 and stages > 1:
        raise UsageError(f"{name} needs at least two ranks")
    sizes = split.split(",") if split else [str(layers // stages)] * stages
    if len(sizes) != stages or not all(map(str.isdecimal, sizes)) or sum(map(int, sizes)) != layers:
        raise UsageError(f"{spec}: give {stages} layer counts that add up to {layers} after a ':'")
    return Layout(spec, name, [int(size) for size in sizes])


def select_gpu(rank: int, ranks: int, share_gpu: bool) -> None:
    """All ranks are on one host, so a rank is also its local rank."""
    if share_gpu:
        os.environ["NCCL_HOSTID"] = f"rank{rank}"  # NCCL lets only different hosts share a GPU
    gpus = torch.cuda.device_count()
    if gpus == 0:
        raise UsageError("PyTorch finds no CUDA GPU")
    if gpus < ranks and not share_gpu:
        raise UsageError(f"{ranks} ranks need {ranks} GPUs, not {gpus}; or pass --share-gpu")
    torch.cuda.set_device(rank % gpus)
    torch.set_default_device("cuda")


def launcher_value(open_mpi_name: str, mpich_name: str, default: int) -> int:
    return int(os.environ.get(open_mpi_name, os.environ.get(mpich_name, default)))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("schedules", nargs="+", metavar="NAME[:LAYERS,PER,STAGE]", help=", ".join(SCHEDULES))
    add("--model", choices=MODELS, default="llama-1b")
    add("--seq", type=positive, default=2048)
    add("--micro-batch-size", type=positive, default=1)
    add("--micro-batches", type=positive, default=16)
    add("--steps", type=positive, default=4)
    add("--compile", action="store_true")
    add("--fp8", action="store_true", help="FP8 block matrices; needs torchao")
    add("--share-gpu", action="store_true", help="let several ranks use one GPU")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    rank = launcher_value("OMPI_COMM_WORLD_RANK", "PMI_RANK", 0)
    ranks = launcher_value("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", 1)
    try:
        if launcher_value("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", ranks) != ranks:
            raise UsageError("all ranks must be on one host")
        layouts = [parse_layout(spec, MODELS[args.model].layers, ranks) for spec in args.schedules]
        select_gpu(rank, ranks, args.share_gpu)
    except UsageError as error:
        if rank != 0:
            time.sleep(5)  # mpirun ends every rank, the first too, as soon as one exits
        sys.exit(f"torch_pipeline: {error}" if rank == 0 else 1)

    torch._functorch.config.donated_buffer = False  # a split backward reuses saved tensors
    dist.init_process_group("nccl", "tcp://127.0.0.1:29517", rank=rank, world_size=ranks)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for layout in layouts:
            result = measure(args, layout)
            if rank == 0:
                print(json.dumps(result), flush=True)
            torch.cuda.empty_cache()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
