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
    "{% if loop.last and message.role == 'assistant' %}({{ message.reasoning or 'hm' }}){% endif %}"
    "{{ message.content }}",
)
BLOCKS = (
    "{% for m in messages %}{% if m.role != 'assistant' %}[{{ m.content }}]{% else %}"
    "{%- generation -%} :{{ m.content | trim }} {%- endgeneration %}-"
    "{% generation %}{{ eos_token }}!{% endgeneration %}{% endif %}{% endfor %}"
)
TOOLS = PLAIN.replace("<end>", "{{ message.tool_calls | tojson if message.tool_calls }}<end>")


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


CHAT = [{"role": "system", "content": "be kind"}, *turns("hi", "hi", "and?", " né 語")]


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
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (work.model / "tokenizer_config.json").write_text(json.dumps(settings))


def chats(*conversations):
    return {"chat.jsonl": json_lines(conversations, key="messages")}


def marked_text(work, record, *flags):
    """The record, or the list of messages, as stored, with what is learned in «»."""
    record = record if isinstance(record, dict) else {"messages": record}
    (tokens,) = work.documents({"chat.jsonl": json.dumps(record)}, "--overwrite", *flags)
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
        ([{"name": "rag", "template": "-"}, {"name": "default", "template": PLAIN}], MARKED),
        (REASONING, MARKED.replace("« né", "«(hm) né")),
        (BLOCKS, "[be kind][hi]«:hi»-«</s>!»[and?]«:né 語»-«</s>!»"),
    ],
    ids=["plain", "named", "reasoning", "blocks"],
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
    save_template(work, PLAIN + "{{ messages[0].tool_calls }}")
    messages = turns("a", None)
    messages[1]["tool_calls"] = [{"name": "f"}]
    assert "would drop the tool_calls of message 2" in work.error(chats(messages))


@pytest.mark.parametrize(
    ("template", "expected"),
    [(PLAIN, "<end>\n<turn>assistant\n«d<end>»\n"), (BLOCKS, "[a]:b-</s>![c]«:d»-«</s>!»")],
    ids=["plain", "blocks"],
)
@pytest.mark.parametrize(
    "switch", [{"weight": 0}, {"weight": "0"}, {"weight": 0.0}, {"train": False}], ids=str
)
def test_a_turn_that_is_switched_off_is_context_only(work, template, expected, switch):
    save_template(work, template)
    messages = turns("a", "b", "c", "d")
    messages[1] |= switch
    text = marked_text(work, messages)
    assert text.endswith(expected)
    assert text.count("«") == expected.count("«")


def sharegpt(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"conversations": sharegpt(("human", "a"), ("gpt", "b"))}, "[a]«b»"),
        ({"system": "s", "conversations": sharegpt(("Human", "a"), ("gpt", "b"))}, "[s][a]«b»"),
        ({"system": "s", "messages": turns("a", "b")}, "[s][a]«b»"),
        ({"system": "be kind", "messages": CHAT[:3]}, "[be kind][hi]«hi»"),
        ({"messages": json.dumps(turns("a", "b")), "prompt": "a", "system": ""}, "[a]«b»"),
        ({"instruction": "a", "input": "b", "output": "c", "text": "abc"}, "[a\nb]«c»"),
        ({"Instruction": "a", "Input": "", "Output": "c"}, "[a]«c»"),
        ({"instruction": "a", "output": "b", "history": [["c", "d"]]}, "[c]«d»[a]«b»"),
        ({"prompt": turns("a", "b", "c"), "completion": turns("", "d")[1:]}, "[a]b[c]«d»"),
        ({"prompt": turns("a"), "completion": "b"}, "[a]«b»"),
        ({"prompt": "a:", "completion": " b"}, "a:« b</s>»"),
        ({"prompt": "a:", "completion": " b</s>"}, "a:« b</s>»"),
        ({"input_ids": [0, 2, 3, 1], "labels": [-100, -100, 3, 1]}, "<s><turn>«<end></s>»"),
        (
            {"input_ids": [0, 2, 1], "loss_mask": [0, 1, 1], "attention_mask": [1, 1, 0]},
            "<s>«<turn>»",
        ),
    ],
)
def test_each_kind_of_record(work, record, expected):
    each = "{{ m.content + '<end>' if m.role == 'assistant' else '[' + m.content + ']' }}"
    save_template(work, "{% for m in messages %}" + each + "{% endfor %}")
    text = marked_text(work, record)
    assert (text if "input_ids" in record else text.replace("<end>", "")) == expected
    assert work.record()["chat"]


def test_a_completion_records_its_end_token_and_no_template(work):
    marked_text(work, {"prompt": "a", "completion": "b"})
    assert work.record()["end_token_ids"] == [1]
    assert "chat_template" not in work.record()


def test_a_key_that_is_not_read_is_named_and_one_can_be_ignored(work):
    record = {"id": 7, "tools": [{"name": "f"}], "messages": turns("a", "b")}
    record["messages"][0]["lang"] = "en"
    assert "--ignore-key tools" in work.error({"chat.jsonl": json.dumps(record)})
    marked_text(work, record, "--ignore-key", "tools")
    assert "Keys that were not read: 'id', 'lang'." in work.said


def test_the_script_ends_with_a_sample(work):
    assert marked_text(work, CHAT) == MARKED
    assert work.said.endswith(f"with what is learned in «»:\n{MARKED}\n")


def test_the_content_hash_notices_a_changed_mask(work):
    messages = turns("a", "b", "c", "d")
    tokens, first = work.documents(chats(messages)), work.record()["content_hash"]
    messages[1]["weight"] = 0
    assert work.documents(chats(messages), "--overwrite") == tokens
    assert work.record()["content_hash"] != first


def test_overlong_conversations_are_cut_after_a_whole_answer_if_one_fits(work):
    first = "<s><turn>user\na<end>\n<turn>assistant\n«b"
    assert (
        marked_text(work, turns("a", "b", "c", "d" * 30), "--truncate-to", 50) == first + "<end>»"
    )
    assert "Cut 1 conversation short" in work.said
    assert marked_text(work, turns("a", "b" * 30), "--truncate-to", 22) == first + "b»"
    assert "The longest needs --seq-length 22" in work.said
    work.documents(chats(turns("a" * 30, "b"), turns("a", "b")), "--truncate-to", 22, "--overwrite")
    assert "(1 with too long a prompt left out)" in work.said


def test_a_model_without_a_template_needs_the_flag(work):
    save_template(work, None)
    assert "--chat-template" in work.error(chats(CHAT))
    (work.folder / "mine.jinja").write_text("\ufeff" + PLAIN, newline="\r\n")
    assert marked_text(work, CHAT, "--chat-template", "mine.jinja") == MARKED


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"text": "a"}]}, ':2: message 1 must look like {"role"'),
        ({"messages": [{"role": "bot", "content": "a"}]}, ':2: message 1: the role "bot" is'),
        ({"messages": turns("a", None)}, ":2: message 2: 'content' must be text, not null"),
        ({"messages": turns([{"type": "image"}], "a")}, ":2: message 1: 'content' must be text"),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, ":2: message 1: 'tool_calls'"),
        ({"messages": turns("no", "a")}, ":2: the chat template refuses it: never"),
        ({"messages": [CHAT[2] | {"weight": 0.5}]}, ":2: message 1: 'weight' is 0.5"),
        ({"messages": [CHAT[1] | {"weight": 1}]}, ":2: message 1: its weight asks to learn a user"),
        ({"messages": CHAT, "weight": 2}, ":2: 'weight' is 2"),
        ({"messages": CHAT, "images": ["a.png"]}, ":2: 'images' cannot be used"),
        ({"messages": CHAT, "rejected": CHAT}, ":2: 'rejected' cannot be used"),
        ({"messages": CHAT, "tools": "[{"}, ":2: 'tools' must be JSON"),
        ({"messages": turns("\ud83d", "a")}, ":2: it holds '\\ud83d'"),
        ({"prompt": "a", "completion": "b", "system": "c"}, ":2: 'system' cannot be used"),
        ({"prompt": "a", "completion": "b", "label": False}, ":2: 'label' is false"),
        ({"instruction": "a", "output": None}, ":2: 'output' is null"),
        ({"input_ids": [1, 2], "labels": [2, 1]}, ":2: each of 'labels' must equal its token"),
        ({"text": "a"}, ":1 is a conversation, but chat.jsonl:2 is text"),
    ],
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
