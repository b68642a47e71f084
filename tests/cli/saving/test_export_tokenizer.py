"""What the data was made with reaches the export: its tokenizer, template and end tokens."""

import json
import shutil

import numpy as np
import pytest
from harness import REFERENCES, read_safetensors
from keeping import IN_PLACE, checkpoint, export, history, tensors_in
from test_chat import PLAIN, chats, turns, work  # noqa: F401
from test_tokenize import json_lines
from transformers import AutoTokenizer, GenerationConfig

SHORT = ("--seq-length", 32, "--micro-batches", 2, "--train-iters", 2, "--deterministic")
TALK = chats(*[turns("hi", "hello")] * 8)
EOS, END_OF_TURN = 1, 3
EMBEDDINGS = ("model.embed_tokens.weight", "lm_head.weight")


@pytest.fixture
def base(run, work):  # noqa: F811
    """Untied weights for the workspace's 256 tokens, with no chat template."""
    run("train", "--model", "tiny", "--mock-data", "--train-iters", 0, "--export", work.model).ok()
    settings = {"bos_token": "<s>", "eos_token": "</s>"}
    (work.model / "tokenizer_config.json").write_text(json.dumps(settings))
    (work.model / "generation_config.json").write_text('{"eos_token_id": 1, "do_sample": true}')
    (work.folder / "plain.jinja").write_text(PLAIN)
    return work


def ends_in(folder):
    return set(np.ravel(GenerationConfig.from_pretrained(folder).eos_token_id).tolist())


def matrix(folder, name):
    dtype, shape, data = read_safetensors(folder / "model.safetensors")[name]
    if dtype == "BF16":
        data = (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).tobytes()
    return np.frombuffer(data, np.float32).reshape(shape)


@pytest.mark.parametrize("keeps_folder", [True, False])
def test_a_base_model_gets_the_template_and_stops_at_its_end(run, tmp_path, base, keeps_folder):
    trained = base.documents(TALK, "--chat-template", "plain.jinja")[0]
    if not keeps_folder:
        shutil.rmtree(base.prefix.with_suffix(".tokenizer"))
    flags = ["--model", base.model, "--data-path", base.prefix, *SHORT]
    run("train", *flags, "--save", "saved", "--export", "hf").ok()
    shutil.rmtree(base.prefix.parent)
    export(tmp_path, "--load", "saved", "--export", "again").ok()
    for folder in (tmp_path / "hf", tmp_path / "again"):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.apply_chat_template(turns("hi", "hello"))["input_ids"] == trained
        assert ends_in(folder) == {EOS, END_OF_TURN}
        assert GenerationConfig.from_pretrained(folder).do_sample


def test_an_end_token_is_made_to_follow_a_marker_of_plain_text(run, tmp_path, base):
    (base.folder / "plain.jinja").write_text(PLAIN.replace("<end>", "[done]"))
    base.documents(TALK, "--chat-template", "plain.jinja")
    flags = ["--model", base.model, "--data-path", base.prefix, *SHORT, "--seq-length", 64]
    assert '"[done]"' in run("train", *flags, "--export", "hf").ok().err
    generation = GenerationConfig.from_pretrained(tmp_path / "hf")
    ((ids, bias),) = generation.sequence_bias
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").decode(ids) == "done]</s>"
    assert bias > 100
    assert generation.stop_strings is None  # generate() would ask for a tokenizer


def test_a_preset_gets_the_tokenizer_of_its_data_or_of_a_model(run, tmp_path, base):
    (tokens,) = base.documents({"a.jsonl": json_lines(["the cat sat " * 9])})
    run("train", "--model", "tiny", "--data-path", base.prefix, *SHORT, "--export", "data").ok()
    run("train", "--model", "tiny", "--mock-data", *SHORT, "--save", "bare").ok()
    lender = ["--load", "bare", "--model", base.model]
    export(tmp_path, *lender, "--export", "lent").ok()
    run("train", *lender, "--mock-data", *SHORT, "--finetune", "--export", "tuned").ok()
    for name in ("data", "lent", "tuned"):
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / name)
        assert [*tokenizer("the cat sat " * 9)["input_ids"], EOS] == tokens
        assert ends_in(tmp_path / name) == {EOS}
    assert json.loads((tmp_path / "data" / "config.json").read_text())["eos_token_id"] == EOS
    other = ["--model", REFERENCES / "tied", "--export", "wrong"]
    export(tmp_path, "--load", "bare", *other).refused("has a vocabulary of 67")


def add_tokens(base, *tokens):
    """Makes data with a copy of the model's tokenizer that has more tokens."""
    tokenizer = AutoTokenizer.from_pretrained(base.model)
    tokenizer.add_tokens(list(tokens))
    tokenizer.save_pretrained(base.folder / "extended")
    files = {"a.jsonl": json_lines([f"a{tokens[0]}b{tokens[-1]}" * 40])}
    base.documents(files, "--model", "extended", "--overwrite")
    return "--data-path", base.prefix


@pytest.mark.parametrize(
    ("ranks", "start"),
    [
        (None, ()),
        (4, ("--tensor-parallel-size", 2, "--data-parallel-size", 2)),
        (None, ("--load", "first", "--finetune")),
        (2, ("--load", "first", "--reset-data", "--data-parallel-size", 2)),
    ],
)
@pytest.mark.slow
def test_added_tokens_grow_the_embedding_by_mean_rows(run, tmp_path, base, ranks, start):
    still = ["--model", base.model, *SHORT, "--lr", 0]
    run("train", *still, "--mock-data", "--train-iters", 1, "--save", "first").ok()
    data = add_tokens(base, "<a>", "<b>", "<c>")
    result = run("train", *still, *data, *start, "--export", "hf", ranks=ranks).ok()
    assert "grows by 3 rows" in result.out
    for name in EMBEDDINGS:
        old, new = matrix(base.model, name), matrix(tmp_path / "hf", name)
        assert np.array_equal(new[:256], old)
        assert new[256:] == pytest.approx(np.tile(old.mean(0, dtype=np.float64), (3, 1)), abs=1e-8)
    assert json.loads((tmp_path / "hf" / "config.json").read_text())["vocab_size"] == 259
    assert AutoTokenizer.from_pretrained(tmp_path / "hf")("<c>")["input_ids"] == [258]


def test_added_tokens_are_refused_at_once_if_the_embedding_is_frozen(run, base):
    flags = ["--model", base.model, *add_tokens(base, "<a>"), *SHORT, "--lora-rank", 2]
    run("train", *flags).refused("holds token 256", "frozen embedding")
    base.documents({"a.jsonl": json_lines(["ab" * 80])}, "--model", "extended", "--overwrite")
    run("train", *flags).ok()


def test_a_run_with_a_grown_embedding_resumes_and_keeps_its_tokens(run, tmp_path, base):
    flags = ["--model", base.model, *add_tokens(base, "<a>"), *SHORT]
    unbroken = run("train", *flags, "--save", "unbroken").ok()
    for _ in range(2):
        run("train", *flags, *IN_PLACE, "--exit-interval", 1).ok()
    assert history(tmp_path / "records") == history(unbroken.folder)
    ours, theirs = (tensors_in(checkpoint(tmp_path / name, 2)) for name in ("saved", "unbroken"))
    assert ours == theirs
    add_tokens(base, "<other>")
    run("train", *flags, "--load", "saved", "--finetune").refused("mean other tokens")


def test_tokens_that_were_added_in_the_models_own_folder_grow_it_too(run, tmp_path, base):
    data = add_tokens(base, "<a>", "<b>")
    shutil.copytree(base.folder / "extended", base.model, dirs_exist_ok=True)
    run("train", "--model", base.model, *data, *SHORT, "--export", "hf").ok()
    assert matrix(tmp_path / "hf", EMBEDDINGS[0]).shape[0] == 258
    run("train", "--model", "hf", *data, *SHORT).ok()
    run("train", "--model", REFERENCES / "tied", *data, *SHORT).refused("vocabulary is 67")
