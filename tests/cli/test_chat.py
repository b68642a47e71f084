"""Conversations, from JSON Lines through a chat template to a step's loss."""

import json
from itertools import groupby

import numpy as np
import pytest
from test_tokenize import Workspace, json_lines, read_documents
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

PLAIN = """\
{{ bos_token }}{% for message in messages %}
<turn>{{ message.role }}
{{ message.content }}<end>
{% endfor %}
{% if add_generation_prompt %}<turn>assistant
{% endif %}"""
# As Qwen3's: only the last turn shows its reasoning.
REASONING = PLAIN.replace(
    "{{ message.content }}",
    "{% if loop.last and message.role == 'assistant' %}({{ message.reasoning }}){% endif %}"
    "{{ message.content }}",
)
# As Mistral's: there is no prompt, and the system message moves to a user's turn that is last.
INSTRUCT = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[{% if loop.last %}{{ messages[0].content }}{% endif %}{{ m.content }}]"
    "{% else %}{% generation %}{{ m.content | trim }} {{ eos_token }}{% endgeneration %}"
    "{% endif %}{% endfor %}"
)
TOOLS = PLAIN.replace("<end>", "{{ message.tool_calls | tojson if message.tool_calls }}<end>")


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


CHAT = [{"role": "system", "content": "be kind"}, *turns("hi", "hi", "and?", " né 語")]
CHAT[-1]["reasoning"] = "hm"


@pytest.fixture
def work(tmp_path):
    alphabet = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set("ĀāĂă"))  # 256 ids in all
    tokens = ["<s>", "</s>", "<turn>", "<end>", *alphabet]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.add_special_tokens(tokens[:4])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    tokenizer.decoder = decoders.ByteLevel()
    workspace = Workspace(tmp_path)
    workspace.use(tokenizer)
    save_template(workspace, PLAIN)
    return workspace


def save_template(work, template):
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
    (work.model / "tokenizer_config.json").write_text(json.dumps(settings))


def chats(*conversations):
    return {"chat.jsonl": json_lines(conversations, key="messages")}


def marked_text(work, messages, *flags):
    """The conversation as stored, with what is learned in «»."""
    (tokens,) = work.documents(chats(messages), *flags)
    mask = work.prefix.with_suffix(".mask").read_bytes()
    text = ""
    for learned, run in groupby(zip(tokens, mask, strict=True), key=lambda pair: pair[1]):
        part = work.tokenizer.decode([token for token, _ in run], skip_special_tokens=False)
        text += f"«{part}»" if learned else part
    return text


MARKED = (
    "<s><turn>system\nbe kind<end>\n<turn>user\nhi<end>\n<turn>assistant\n«hi<end>»\n"
    "<turn>user\nand?<end>\n<turn>assistant\n« né 語<end>»\n"
)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, MARKED),
        ([{"name": "rag", "template": ""}, {"name": "default", "template": PLAIN}], MARKED),
        (REASONING, MARKED.replace("« né", "«(hm) né")),
        (INSTRUCT, "[hi]«hi </s>»[and?]«né 語 </s>»"),
    ],
    ids=["plain", "named", "reasoning", "instruct"],
)
def test_the_mask_covers_each_assistant_turn_with_its_end_token(work, template, expected):
    save_template(work, template)
    assert marked_text(work, CHAT) == expected


def test_parts_spellings_weights_and_tool_calls_under_a_template_file(work):
    (work.model / "chat_template.jinja").write_text(TOOLS)
    messages = turns([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "c", "d", None)
    messages[1] |= {"weight": 0, "role": "Assistant ", "tool_calls": None}
    messages[3]["tool_calls"] = [{"name": "<é>"}]
    assert marked_text(work, messages) == (
        "<s><turn>user\nab<end>\n<turn>assistant\nc<end>\n<turn>user\nd<end>\n"
        '<turn>assistant\n«[{"name": "<é>"}]<end>»\n'
    )


def test_tool_calls_that_a_template_names_but_does_not_show_are_refused(work):
    # As DeepSeek-R1-Distill's, which shows them only beside a null content.
    save_template(work, TOOLS.replace("if message.tool_calls", "if message.content is none"))
    messages = turns("a", None)
    messages[1]["tool_calls"] = [{"name": "f"}]
    assert "would drop the tool_calls of message 2" in work.error(chats(messages))


def test_a_model_without_a_template_needs_the_flag(work):
    save_template(work, None)
    assert "--chat-template" in work.error(chats(CHAT))
    (work.folder / "mine.jinja").write_text("\ufeff" + PLAIN, newline="\r\n")
    assert marked_text(work, CHAT, "--chat-template", "mine.jinja") == MARKED


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"from": "human", "value": "a"}]}, ':2: message 1 must look like {"role"'),
        ({"messages": [{"role": "bot", "content": "a"}]}, ':2: message 1 has the role "bot"'),
        ({"messages": turns("a", None)}, ":2: message 2: 'content' must be text, not null"),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, ":2: the chat template would"),
        ({"messages": turns("no", "a")}, ":2: the chat template refuses it: never"),
        ({"text": "a"}, ":1 is a conversation, but chat.jsonl:2 is text"),
    ],
    ids=["sharegpt", "role", "null", "tools", "template", "mixed"],
)
def test_a_bad_conversation_is_named_by_its_line(work, record, message):
    save_template(work, "{{ raise_exception('never') if messages[0].content == 'no' }}" + PLAIN)
    lines = json_lines([CHAT], key="messages") + json.dumps(record)
    assert "chat.jsonl" + message in work.error({"chat.jsonl": lines})
    assert not list(work.prefix.parent.iterdir())


def test_text_written_over_conversations_leaves_no_mask(work):
    work.documents(chats(CHAT))
    work.documents({"a.txt": "a"}, "--overwrite")
    assert not work.prefix.with_suffix(".mask").exists()


def test_what_cannot_be_used_is_counted_and_reported(work, run):
    conversations = [turns("a", "b"), turns("a"), turns("a" * 60, "b"), turns("c", "d")]
    result = work.run(chats(*conversations))
    assert "3 conversations (1 with no assistant turn left out)" in result.stdout
    assert "The longest needs --seq-length 82" in result.stdout
    train = ["train", "--model", "tiny", "--data-path", work.prefix, "--train-iters", 1]
    train += ["--micro-batches", 1]
    table = run(*train, "--seq-length", 50).ok().out
    assert "2 conversations fill their samples to 92.0%; 1 too long for --seq-length 50" in table
    run(*train, "--seq-length", 22).refused("all 3 conversations", "--seq-length 22")


def test_packed_conversations_give_the_loss_of_each_alone(work, run):
    conversations = [CHAT, turns("a", "bc"), turns("what?", "nothing at all")]
    train = ["train", "--model", "tiny", "--data-path", work.prefix, "--seq-length", 160]
    train += ["--micro-batches", 1, "--train-iters", 1, "--precision", "fp32"]

    def loss_and_targets(*packed):
        work.documents(chats(*packed), "--overwrite")
        targets = sum(work.prefix.with_suffix(".mask").read_bytes())
        return run(*train).ok().column("loss")[0], targets

    losses, targets = zip(*map(loss_and_targets, conversations), strict=True)
    packed, _ = loss_and_targets(*conversations)
    assert sum(map(len, read_documents(work.prefix)[1])) <= 160
    assert packed == pytest.approx(np.average(losses, weights=targets), rel=1e-6)
    together = run(*train, "--reset-attention-mask=false").ok().column("loss")[0]
    assert together != pytest.approx(packed, rel=1e-5)
