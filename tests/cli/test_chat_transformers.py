"""Ids and masks against transformers, on a published model."""

import random

import pytest
import transformers
from test_tokenize import Workspace, json_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def test_ids_and_masks_equal_apply_chat_template(tmp_path):
    rng = random.Random(0)
    conversations = [random_conversation(rng) for _ in range(500)]
    work = Workspace(tmp_path)
    files = {"chat.jsonl": json_lines(conversations, key="messages")}
    # AutoTokenizer would rebuild it as GPT-2's, without the rule for digits in its tokenizer.json.
    try:
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(MODEL)
    except OSError:
        pytest.skip(f"{MODEL} cannot be downloaded")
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
