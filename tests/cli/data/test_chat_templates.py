"""Templates of each style: transformers' ids, the right turns learned, and nothing lost."""

import json
import re
import shutil
from pathlib import Path

import pytest
import transformers
from test_chat import chats, marked_text, save_template, turns, work  # noqa: F401
from test_tokenize import pieces, read_documents
from test_tokenize_formats import parquet
from tokenizers import AddedToken

# ruff: noqa: F811

TEMPLATES = {p.stem: p.read_text() for p in Path(__file__).parent.glob("chat_templates/*.jinja")}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water"}}]
SYSTEM = {"role": "system", "content": "be kind"}
OBAN = '{"port": "Oban"}'


def use_style(work, style, special=True):
    """With `special`, the template's tags are tokens."""
    save_template(work, TEMPLATES[style])
    if special:
        work.tokenizer.add_special_tokens(re.findall(r"<[^<>\s]+>", TEMPLATES[style]))
        work.tokenizer.save(str(work.model / "tokenizer.json"))


def call(arguments, number=1, text=None):
    function = {"name": "tide", "arguments": arguments}
    calls = [{"id": f"call{number:05}", "type": "function", "function": function}]
    return {"role": "assistant", "content": text, "tool_calls": calls}


def result(text, number=1):
    return {"role": "tool", "content": text, "tool_call_id": f"call{number:05}"}


def learned(work, record, *flags):
    return re.findall("«(.*?)»", marked_text(work, record, *flags), re.DOTALL)


def assert_ids_are_transformers(work, messages, folder=None, **variables):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder or work.model)
    expected = tokenizer.apply_chat_template(messages, return_dict=False, **variables)
    assert read_documents(work.prefix)[1] == [expected]


@pytest.mark.parametrize("special", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize(
    ("style", "end", "expected"),
    [
        ("chatml", "<|im_end|>", [" a\n", "", "<b>"]),
        ("llama3", "<|eot_id|>", ["a", "", "<b>"]),
        ("mistral", "</s>", [" a", " ", " <b>"]),
        ("qwen3", "<|im_end|>", [" a\n", "", "<think></think><b>"]),
        ("gemma", "<end_of_turn>", ["a", "", "<b>"]),
        ("deepseek", "</s>", [" a\n", "", "<b>"]),
    ],
)
def test_answers_are_learned_with_their_whole_end_marker(work, style, end, expected, special):
    use_style(work, style, special)
    messages = [SYSTEM, *turns("a", " a\n", "", "", "assistant\n<b>", "<b>")]
    assert learned(work, messages) == [answer + end for answer in expected]
    assert_ids_are_transformers(work, messages)
    token, record = work.tokenizer.token_to_id(end), work.record()
    ends = ([], [end]) if token is None else ([token], [])
    assert (record["end_token_ids"], record["stop_strings"]) == ends
    assert record["chat_template"] == TEMPLATES[style]


CALLS = {
    "llama3": [f"tide {OBAN}<|eom_id|>", 'tide {"days": 2}<|eom_id|>', "noon<|eot_id|>"],
    "mistral": [
        f'[TOOL_CALLS]{{"name": "tide", "arguments": {OBAN}}}call00001</s>',
        '[TOOL_CALLS]{"name": "tide", "arguments": {"days": 2}}call00002</s>',
        " noon</s>",
    ],
    "qwen3": [
        f"<tool_call>tide {OBAN}</tool_call><|im_end|>",
        '<tool_call>tide {"days": 2}</tool_call><|im_end|>',
        "<think></think>noon<|im_end|>",
    ],
    "deepseek": [
        f"<｜calls｜><｜call｜>tide {OBAN}</s>",  # noqa: RUF001
        '<｜call｜>tide {"days": 2}</s>',  # noqa: RUF001
        "noon</s>",
    ],
}


def tool_use(spell):
    first = [call(spell({"port": "Oban"})), result("11:58")]
    return [
        *turns("when?"),
        *first,
        call(spell({"days": 2}), 2),
        result("", 2),
        *turns("", "noon")[1:],
    ]


@pytest.mark.parametrize("spell", [dict, json.dumps], ids=["object", "string"])
@pytest.mark.parametrize("style", CALLS)
def test_calls_are_learned_as_json_and_results_are_not(work, style, spell):
    use_style(work, style)
    tools = None if style == "deepseek" else TOOLS
    record = {"messages": tool_use(spell), "tools": json.dumps(tools)}
    assert learned(work, record) == CALLS[style]
    assert_ids_are_transformers(work, tool_use(dict if tools else json.dumps), tools=tools)


def test_the_nulls_that_parquet_pads_with_are_not_arguments(work):
    use_style(work, "llama3")
    work.documents({"a.parquet": parquet([{"messages": tool_use(dict), "tools": TOOLS}])})
    assert_ids_are_transformers(work, tool_use(dict), tools=TOOLS)


def test_older_spellings_of_a_call(work):
    use_style(work, "llama3")
    function = {"name": "tide", "arguments": OBAN}
    openai = [*turns("a"), {"role": "assistant", "function_call": function}]
    openai.append({"role": "function", "name": "tide", "content": "b"})
    pairs = [("human", "a"), ("function_call", json.dumps(function)), ("observation", "b")]
    sharegpt = [{"from": speaker, "value": value} for speaker, value in pairs]
    for record in ({"messages": openai}, {"conversations": sharegpt}):
        assert learned(work, record | {"functions": [TOOLS[0]["function"]]}) == CALLS["llama3"][:1]
        messages = [*turns("a"), call({"port": "Oban"}), result("b")]
        assert_ids_are_transformers(work, messages, tools=TOOLS)


@pytest.mark.parametrize(
    ("style", "joined"), [("gemma", "ab"), ("qwen3", "a b"), ("chatml", "a b")]
)
def test_parts_go_to_a_template_that_reads_them_and_are_joined_for_others(work, style, joined):
    use_style(work, style)
    parts = [{"type": "text", "text": text} for text in ("a ", "b")]
    learned(work, turns(parts, parts))
    assert_ids_are_transformers(work, turns(joined, joined))


THOUGHT = "<think>\nhm\n</think>\n\nb"
REASONED = {"role": "assistant", "content": "b", "reasoning_content": "hm"}


@pytest.mark.parametrize(
    ("style", "record", "lost"),
    [
        ("mistral", {"messages": [*turns("a"), SYSTEM, *turns("b", "c")]}, "text of message 2"),
        ("qwen3", {"messages": [SYSTEM | {"role": "developer"}, *turns("a", "b")]}, "(developer)"),
        ("chatml", {"messages": turns("a", "b"), "tools": TOOLS}, "its 'tools'"),
        ("chatml", {"messages": turns("a", "b"), "documents": [{"text": "c"}]}, "its 'documents'"),
        ("qwen3", {"messages": [SYSTEM | {"tools": TOOLS}, *turns("a", "b")]}, "its 'tools'"),
        ("chatml", {"messages": [*turns("a"), call(OBAN)]}, "the tool_calls of message 2"),
        ("llama3", {"messages": [*turns("a"), call(OBAN, text="b")]}, "text beside the tool_calls"),
        ("deepseek", {"messages": turns("a", THOUGHT)}, "the reasoning of message 2"),
        ("chatml", {"messages": [*turns("a"), REASONED]}, "the reasoning of message 2"),
        ("chatml", {"messages": [turns("a")[0] | {"name": "Al"}, *turns("b", "c")]}, "the name of"),
    ],
)
def test_what_a_template_would_drop_is_refused(work, style, record, lost):
    use_style(work, style)
    message = work.error({"a.jsonl": "\n" + json.dumps(record)})
    assert "a.jsonl:2: the chat template would drop" in message
    assert lost in message
    assert "--chat-template" in message


def test_reasoning_stripped_from_earlier_turns_is_counted(work):
    use_style(work, "qwen3")
    messages = [*turns("a", THOUGHT, "a"), REASONED, *turns("a", THOUGHT)]
    assert learned(work, messages) == ["b<|im_end|>"] * 2 + ["<think>hm</think>b<|im_end|>"]
    assert "stripped the reasoning from 2 earlier turns" in work.said


def looped(user, assistant, after=""):
    turn = f"{{% if m.role == 'user' %}}{user}{{% else %}}{assistant}{{% endif %}}"
    return ("{% for m in messages %}" + turn + "{% endfor %}" + after).replace(
        "@", "{{ m.content }}"
    )


@pytest.mark.parametrize(
    ("template", "expected", "stop_strings"),
    [
        (looped("<turn>@", "<s>@"), "<turn>a<s>«b<turn>»c<s>«d»", []),
        (looped("Q:@", "A:@ ## End\n"), "Q:aA:«b ## End»\nQ:cA:«d ## End»\n", ["## End"]),
        (looped("Q:@ ", "A:@ "), "Q:a A:«b» Q:c A:«d» ", []),
        (looped("@<s>", "@</r><end>"), "a<s>«b</r><end>»c<s>«d</r><end>»", []),
        (
            looped("<turn>U@<end>", "<turn>A@<end>", "<turn>A"),
            "<turn>Ua<end><turn>A«b<end>»<turn>Uc<end><turn>A«d<end>»<turn>A",
            [],
        ),
        (
            looped("@<s>", "@<end>", "{{ eos_token if not add_generation_prompt }}"),
            "a<s>«b<end>»c<s>«d<end>»</s>",
            [],
        ),
        (looped("{{ m.content | length }}@<s>", "@<end>"), "1a<s>«b<end>»1c<s>«d<end>»", []),
    ],
    ids=["next-header", "words", "none", "two-tags", "always-prompts", "final-end", "counts"],
)
def test_other_ways_to_end_a_turn(work, template, expected, stop_strings):
    save_template(work, template)
    assert marked_text(work, turns("a", "b", "c", "d")) == expected
    assert work.record()["stop_strings"] == stop_strings
    assert ("will not learn to stop" in work.said) == ("«b»" in expected)


def test_a_header_that_takes_the_space_after_it_is_not_learned(work):
    work.tokenizer.add_special_tokens([AddedToken("<bot>", rstrip=True)])
    work.use(work.tokenizer)
    save_template(work, looped("@", "<bot>@<end>"))
    assert marked_text(work, turns("a", " b")) == "a<bot>«b<end>»"


def test_a_record_with_tools_takes_the_template_named_tool_use(work):
    named = {"default": TEMPLATES["chatml"], "tool_use": TEMPLATES["qwen3"]}
    save_template(work, [{"name": name, "template": text} for name, text in named.items()])
    for tools in (None, TOOLS):
        text = marked_text(work, {"messages": turns("a", "b"), "tools": tools})
        assert ("High water" in text) == bool(tools)
        assert_ids_are_transformers(work, turns("a", "b"), tools=tools)
    assert work.record()["chat_template"] == named["default"]


def test_the_copied_tokenizer_has_only_the_template_that_was_used(work):
    stale = ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
    work.words({f"model/{name}": "stale" for name in stale} | {"mine": TEMPLATES["qwen3"]})
    learned(work, {"messages": turns("a", "b"), "tools": TOOLS}, "--chat-template", "mine")
    export = shutil.copytree(work.prefix.with_suffix(".tokenizer"), work.folder / "export")
    assert "chat_template" not in (export / "tokenizer_config.json").read_text()
    (export / "config.json").write_text('{"model_type": "llama"}')
    assert_ids_are_transformers(work, turns("a", "b"), export, tools=TOOLS)


def test_a_broken_template_is_not_a_bad_record(work):
    save_template(work, "{{ messages }}\n{% if %}")
    assert "is broken at line 2" in work.error(chats(turns("a", "b")), "--skip-bad-records")


@pytest.mark.parametrize("style", ["qwen3", "mistral"])
def test_a_long_conversation_takes_no_more_renderings_than_a_short_one(work, style, monkeypatch):
    use_style(work, style)
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 5000)
    renderings, apply = [], transformers.TokenizersBackend.apply_chat_template

    def counting(*arguments, **options):
        renderings[-1] += 1
        return apply(*arguments, **options)

    monkeypatch.setattr(transformers.TokenizersBackend, "apply_chat_template", counting)
    for exchanges in (20, 2000):
        renderings.append(0)
        messages = []
        for n in range(exchanges // 2):
            messages += [*turns(f"q{n}"), call({"port": f"p{n}"}, n), result(f"r{n}", n)]
            messages += turns("", f"a{n}")[1:]
        answers = learned(work, messages)
        assert len(answers) == exchanges
        assert all(
            re.fullmatch(rf"( |<think></think>)?a{n}<[^<]+>", a)
            for n, a in enumerate(answers[1::2])
        )
    assert renderings[1] == renderings[0]
    assert_ids_are_transformers(work, messages)
