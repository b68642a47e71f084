"""Checks published weights against transformers, on the way in and on the way out.

For each model: the loss on real text equals transformers'; fine-tuning over four ranks lowers it;
and transformers loads the export and gives our validation loss. It needs torch, transformers and
the Hugging Face hub or its cache. Flags that it does not know go to `eagerpipe train`.
With `--program build/tests/eagerpipe-emulated --device cuda`, it runs on the emulated GPU.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parents[2]
MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
SEQ, SAMPLES, STEPS = 64, 4, 6
TOLERANCE, BF16_TOLERANCE = 1e-4, 2e-2


def call(*words, folder):
    subprocess.run([str(word) for word in words], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def tokenise(source, folder, name, text):
    (folder / f"{name}.txt").write_text(text)
    call(
        ROOT / "launch" / "tokenize",
        "--model",
        source,
        "--output",
        name,
        f"{name}.txt",
        folder=folder,
    )
    dtype = {8: np.uint16, 4: np.int32}[(folder / f"{name}.idx").read_bytes()[17]]
    return torch.tensor(np.fromfile(folder / f"{name}.bin", dtype).astype(np.int64))


def transformers_loss(source, ids):
    """Over the first samples, in FP32."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], report
    inputs, targets = (ids[first : first + SAMPLES * SEQ].view(SAMPLES, SEQ) for first in (0, 1))
    with torch.no_grad():
        logits = model.eval()(inputs).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).item()


def train(program, folder, source, *flags):
    batch = [
        "--seq-length",
        SEQ,
        "--micro-batches",
        SAMPLES,
        "--shuffle=false",
        "--precision",
        "fp32",
    ]
    data = ["--data-path", "train", "--valid-data-path", "valid", "--eval-iters", 1]
    command = [program, "train", "--model", source, "--schedule", "eager1f1b"]
    call(
        ROOT / "launch" / "ranks",
        4,
        *command,
        *batch,
        *data,
        "--output-dir",
        "out",
        *flags,
        folder=folder,
    )
    return [
        json.loads(line) for line in (folder / "out" / "metrics.jsonl").read_text().splitlines()
    ]


def compare(what, ours, theirs, tolerance=TOLERANCE):
    print(f"  {what}: {ours:.6f}, and {theirs:.6f} in transformers", flush=True)
    assert abs(ours - theirs) < tolerance


def check(program, name, folder, flags):
    print(name)
    source = snapshot_download(
        name, allow_patterns=["*.json", "*.txt", "model*.safetensors"], ignore_patterns="*/*"
    )
    # The Python language reference, with its lines joined.
    training = tokenise(source, folder, "train", " ".join(topics["execmodel"].split()))
    validation = tokenise(source, folder, "valid", " ".join(topics["objects"].split()))
    one_step = ["--train-iters", 1, "--lr", 0, *flags]
    (first,) = train(program, folder, source, *one_step)
    published = transformers_loss(source, training)
    compare("loss of the published weights", first["loss"], published)

    # Tuned in the source's dtype, so that the weights evaluated are the weights exported.
    is_bf16 = transformers.AutoConfig.from_pretrained(source).dtype == torch.bfloat16
    tuning = ["--train-iters", STEPS, "--lr", 1e-4, "--precision", "bf16" if is_bf16 else "fp32"]
    steps = train(program, folder, source, *tuning, "--export", "hf", *flags)
    tolerance = BF16_TOLERANCE if is_bf16 else TOLERANCE
    compare("loss of the first step of tuning", steps[0]["loss"], published, tolerance)
    before, after = transformers_loss(source, validation), steps[-1]["val_loss"]
    print(f"  validation loss: {before:.6f} before {STEPS} steps, {after:.6f} after")
    assert after < before
    exported = transformers_loss(folder / "hf", validation)
    compare("validation loss of the run", after, exported, tolerance)
    (again,) = train(program, folder, "hf", *one_step)
    compare("validation loss of the export in FP32", again["val_loss"], exported)
    ours, theirs = (
        transformers.AutoTokenizer.from_pretrained(path) for path in (folder / "hf", source)
    )
    assert ours(topics["objects"]).input_ids == theirs(topics["objects"]).input_ids
    assert ours.chat_template == theirs.chat_template


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--models", nargs="+", default=MODELS, help="names on the hub")
    parser.add_argument("--program", type=Path, default=ROOT / "build" / "eagerpipe")
    arguments, train_flags = parser.parse_known_args()
    transformers.logging.set_verbosity_error()
    for model_name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            check(arguments.program.resolve(), model_name, Path(scratch), train_flags)
