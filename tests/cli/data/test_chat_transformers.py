"""Ids and masks against transformers, on published models."""

import random

import pytest
import transformers
from test_chat import chats, marked_text, turns
from test_chat_templates import TEMPLATES
from test_tokenize import Workspace, json_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
WORDS = ["Hello", " world", ".", "\n", "\n\n", "  ", " né", "日本語", "🙂", "42", "assistant", "<|"]
# The model's own template does not say which text is the assistant's.
TURN = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
MARKED_TURN = (
    "{{'<|im_start|>' + message.role + '\n'}}{% if message.role == 'assistant' %}"
    "{% generation %}{{message.content + '<|im_end|>'}}{% endgeneration %}"
    "{% else %}{{message.content + '<|im_end|>'}}{% endif %}{{'\n'}}"
)


def random_conversation(rng):
    roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(1, 4)
    return [{"role": r, "content": "".join(rng.choices(WORDS, k=rng.randint(0, 9)))} for r in roles]


def published(model):
    try:
        return transformers.AutoTokenizer.from_pretrained(model)
    except OSError:
        pytest.skip(f"{model} cannot be downloaded")


def test_ids_and_masks_equal_apply_chat_template(tmp_path):
    rng = random.Random(0)
    conversations = [random_conversation(rng) for _ in range(500)]
    work = Workspace(tmp_path)
    files = {"chat.jsonl": json_lines(conversations, key="messages")}
    tokenizer = published(MODEL)
    ids = tokenizer.apply_chat_template(conversations, return_dict=False)
    assert work.documents(files, "--model", MODEL) == ids

    marked = tokenizer.apply_chat_template(
        conversations,
        chat_template=tokenizer.chat_template.replace(TURN, MARKED_TURN),
        return_dict=True,
        return_assistant_tokens_mask=True,
    )
    assert marked["input_ids"] == ids
    expected = b"".join(map(bytes, marked["assistant_masks"]))
    assert work.prefix.with_suffix(".mask").read_bytes() == expected


def test_gpt2_has_its_classs_end_token_and_learns_all_of_a_marker_it_lacks(tmp_path):
    tokenizer, work = published(GPT2), Workspace(tmp_path)
    work.tokenizer = tokenizer.backend_tokenizer
    flags = ["--model", GPT2, "--chat-template", "mine.jinja"]
    work.words({"mine.jinja": TEMPLATES["chatml"]})
    assert marked_text(work, turns("2+2?", "4"), *flags).endswith("assistant\n«4<|im_end|>»\n")
    record = work.record()
    assert (record["end_token_ids"], record["stop_strings"]) == ([], ["<|im_end|>"])
    assert list(map(tokenizer.decode, record["stop_sequences"])) == ["|im_end|>"]
    assert (record["vocabulary_size"], record["vocabulary_hash"]) == (50257, "b14bb65a6c0d0ba0")

    work.words({"mine.jinja": TEMPLATES["mistral"]})
    ids = tokenizer.apply_chat_template(turns("a", "b"), None, None, TEMPLATES["mistral"])
    assert work.documents(chats(turns("a", "b")), *flags, "--overwrite") == [ids["input_ids"]]
    assert work.record()["end_token_ids"] == [ids["input_ids"][-1]] == [50256]
