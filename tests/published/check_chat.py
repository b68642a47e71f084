"""A base model, a ShareGPT file and a chat template go in, and a model that chats comes out.

transformers' pipeline loads the export, and must answer new questions in the style of the data and
stop. That is tried with ChatML's marks as the base's tokenizer reads them, and as added tokens.
It needs torch, transformers and the Hugging Face hub or its cache. Flags that it does not know go
to `eagerpipe train`.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import transformers
from check_published import ROOT, call
from huggingface_hub import snapshot_download

MARKS = ["<|im_start|>", "<|im_end|>"]
TEMPLATE = ROOT / "tests" / "cli" / "chat_templates" / "chatml.jinja"
TRAINED = [
    "rain",
    "bread",
    "music",
    "trains",
    "maps",
    "gold",
    "winter",
    "horses",
    "glass",
    "salt",
    "rivers",
    "paper",
]
UNSEEN = ["clocks", "honey"]
TUNING = "--seq-length 64 --micro-batches 2 --train-iters 30 --lr 3e-4 --export tuned"
MOST_TOKENS = 40


def question(topic):
    return f"What do you make of {topic}?"


def conversation(topic):
    turns = {"human": question(topic), "gpt": f"Ahoy! I like {topic}, matey."}
    return {"conversations": [{"from": who, "value": text} for who, text in turns.items()]}


def check(name, adds_marks, folder, flags):
    base = snapshot_download(
        name, allow_patterns=["*.json", "*.txt", "model*.safetensors"], ignore_patterns="*/*"
    )
    (folder / "sharegpt.json").write_text(json.dumps([conversation(topic) for topic in TRAINED]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(MARKS if adds_marks else [], special_tokens=True)
    tokenizer.save_pretrained(folder / "tokenizer")
    tokenize = [ROOT / "launch" / "tokenize", "--model", "tokenizer", "--chat-template", TEMPLATE]
    call(*tokenize, "--output", "chat", "sharegpt.json", folder=folder)
    train = [ROOT / "launch" / "ranks", 2, ROOT / "build" / "eagerpipe", "train", "--model", base]
    call(*train, "--data-path", "chat", *TUNING.split(), *flags, folder=folder)

    chat = transformers.pipeline("text-generation", str(folder / "tuned"))
    for topic in UNSEEN:
        messages = [{"role": "user", "content": question(topic)}]
        (result,) = chat(messages, max_new_tokens=MOST_TOKENS, do_sample=False)
        answer = result["generated_text"][-1]["content"]
        print(f"{question(topic)} {answer!r}", flush=True)
        assert re.fullmatch(rf"Ahoy! I like {topic}, matey\.(<\|im_end\|>)?", answer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub")
    arguments, train_flags = parser.parse_known_args()
    transformers.logging.set_verbosity_error()
    for with_marks in (False, True):
        with tempfile.TemporaryDirectory() as scratch:
            check(arguments.model, with_marks, Path(scratch), train_flags)
