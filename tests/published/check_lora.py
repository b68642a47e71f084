"""A published model learns a chat style by LoRA, and PEFT and transformers load the results.

With the adapter, PEFT's model must answer new questions in the style of the data, which the base
model does not, and the merged export must give the same logits. It needs torch, transformers, peft
and the Hugging Face hub or its cache. Flags that it does not know go to `eagerpipe train`.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import transformers
from check_chat import MOST_TOKENS, TRAINED, UNSEEN, conversation, question
from check_published import ROOT, call
from huggingface_hub import snapshot_download
from peft import AutoPeftModelForCausalLM

TUNING = "--lora-rank 8 --seq-length 128 --micro-batches 2 --train-iters 30 --lr 1e-3"
OUTPUTS = "--export merged --export-adapter adapter"


def answer(model, tokenizer, prompt):
    ids = model.generate(**prompt, max_new_tokens=MOST_TOKENS, do_sample=False)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


@torch.no_grad()
def check(name, folder, flags):
    snapshot_download(
        name, allow_patterns=["*.json", "*.txt", "model*.safetensors"], ignore_patterns="*/*"
    )
    (folder / "sharegpt.json").write_text(json.dumps([conversation(topic) for topic in TRAINED]))
    tokenize = [ROOT / "launch" / "tokenize", "--model", name]
    call(*tokenize, "--output", "chat", "sharegpt.json", folder=folder)
    train = [ROOT / "launch" / "ranks", 2, ROOT / "build" / "eagerpipe", "train", "--model", name]
    call(*train, "--data-path", "chat", *TUNING.split(), *OUTPUTS.split(), *flags, folder=folder)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "adapter")
    adapted = AutoPeftModelForCausalLM.from_pretrained(folder / "adapter", dtype=torch.float32)
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder / "merged")
    for topic in UNSEEN:
        messages = [{"role": "user", "content": question(topic)}]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        with adapted.disable_adapter():
            before = answer(adapted, tokenizer, prompt)
        after = answer(adapted, tokenizer, prompt)
        difference = (adapted(**prompt).logits - merged(**prompt).logits).abs().max().item()
        print(f"{question(topic)}\n  before: {before!r}\n  after: {after!r}")
        print(f"  the merged model's logits differ by at most {difference:.1e}", flush=True)
        assert "Ahoy" not in before
        assert after == f"Ahoy! I like {topic}, matey."
        assert difference < 1e-3


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub"
    )
    arguments, train_flags = parser.parse_known_args()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        check(arguments.model, Path(scratch), train_flags)
