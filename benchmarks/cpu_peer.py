"""Compares the CPU back end, on one rank, with transformers and PyTorch on the same cores.

Both train the model of a config.json in FP32 on random tokens, with clipping and AdamW.
With --lora-rank, both adapt every matrix of the blocks, and PyTorch does so through PEFT.
"""

import argparse
import statistics
import time

import torch
from launching import print_header, print_row, train
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

STEPS = 4


def pytorch_rate(config_path: str, seq: int, micro_batches: int, lora_rank: int) -> float:
    config = AutoConfig.from_pretrained(config_path)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if lora_rank:
        lora = LoraConfig(r=lora_rank, lora_alpha=lora_rank, target_modules="all-linear")
        model = get_peft_model(model, lora)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        for tokens in torch.randint(config.vocab_size, (micro_batches, 1, seq)):
            (model(tokens, labels=tokens, use_cache=False).loss / micro_batches).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return seq * micro_batches / statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a Hugging Face config.json")
    parser.add_argument("--seq", type=int, default=256)
    parser.add_argument("--micro-batches", type=int, default=2)
    parser.add_argument("--lora-rank", type=int, default=0)
    args = parser.parse_args()

    flags = ["--model", args.config, "--device", "cpu", "--mock-data", "--train-iters", STEPS]
    flags += ["--lora-rank", args.lora_rank] if args.lora_rank else []
    summary, _ = train(1, [*flags, "--seq-length", args.seq, "--micro-batches", args.micro_batches])
    ours = summary["tokens_per_s"]
    peer = pytorch_rate(args.config, args.seq, args.micro_batches, args.lora_rank)
    print_header("eagerpipe", "PyTorch", "ratio")
    print_row(f"{ours:,.0f}", f"{peer:,.0f}", f"{ours / peer:.2f}")


if __name__ == "__main__":
    main()
