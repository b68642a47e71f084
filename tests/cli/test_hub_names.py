"""Models by their name on the hub, from a cache that the tests lay out."""

import json
import sys

import pytest
from harness import (
    REFERENCES,
    SMALL,
    command_line,
    execute,
    on_rank,
    output_of,
    read_safetensors,
    reference_run,
    write_safetensors,
)

NAME = "some-org/Tied-0.1"
DOWNLOAD = f"hf download {NAME} --exclude '*/*'"
RUN = ("--model", NAME, "--mock-data", "--seq-length", 8, "--train-iters", 1)


def cache_model(cache, names=("config.json", "model.safetensors")):
    """Returns the snapshot of the main branch, beside which is an older, empty one."""
    repository = cache / ("models--" + NAME.replace("/", "--"))
    snapshot = repository / "snapshots" / ("b" * 40)
    for folder in (
        snapshot,
        snapshot.with_name("a" * 40),
        repository / "refs",
        repository / "blobs",
    ):
        folder.mkdir(parents=True)
    (repository / "refs" / "main").write_text(snapshot.name)
    for blob, name in enumerate(names):
        (repository / "blobs" / str(blob)).write_bytes((REFERENCES / "tied" / name).read_bytes())
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    return snapshot


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".cache" / "huggingface" / "hub"


def test_lora_goes_on_with_its_snapshot_once_the_name_means_a_newer_one(run, cache):
    snapshot = cache_model(cache)
    lora = [*RUN, "--lora-rank", 2, "--save", "saved", "--load", "saved"]
    run("train", *lora).ok()
    (snapshot.with_name("a" * 40) / "config.json").symlink_to(snapshot / "config.json")
    (snapshot.parents[1] / "refs" / "main").write_text("a" * 40)
    assert run("train", *lora, "--train-iters", 2).ok().column("step") == [2]


def test_it_trains_and_exports_with_its_tokenizer_from_a_cache_on_each_host(run, tmp_path, cache):
    for folder in (cache, tmp_path / "elsewhere"):
        (cache_model(folder) / "tokenizer_config.json").write_text('{"mine": 1}')
    expected, flags = reference_run("tied", tmp_path)
    flags += ["--model", NAME, "--finetune", "--export", "out"]
    result = run("train", *flags, ranks=2, wrapper=on_rank(1, "export HF_HUB_CACHE=elsewhere")).ok()
    assert result.column("loss") == pytest.approx(expected["loss"], abs=1e-5)
    assert "pretrained weights" in result.out
    assert (tmp_path / "out" / "tokenizer_config.json").read_text() == '{"mine": 1}'


@pytest.mark.parametrize(
    "env",
    [
        {"XDG_CACHE_HOME": "x"},
        {"XDG_CACHE_HOME": "x", "HF_HOME": "~/h"},
        {"HF_HOME": "h", "HUGGINGFACE_HUB_CACHE": "${HOME}/old"},
        {"HUGGINGFACE_HUB_CACHE": "old", "HF_HUB_CACHE": "$HOME/new"},
    ],
)
def test_plan_finds_a_config_where_huggingface_hub_does(tmp_path, env):
    script = "from huggingface_hub.constants import HF_HUB_CACHE; print(HF_HUB_CACHE)"
    folder = output_of([sys.executable, "-c", script], tmp_path, env).strip()
    plan = command_line(["plan", "--ranks", 2, "--model", NAME])
    missing = execute(plan, tmp_path, env).stderr
    assert f"cache at {folder}." in missing
    assert f"hf download {NAME} config.json" in missing
    cache_model(tmp_path / folder, ["config.json"])
    output_of(plan, tmp_path, env)


def test_what_is_not_downloaded_gets_the_command(run, cache):
    run("train", *RUN, "--finetune").refused("not in the Hugging Face cache", DOWNLOAD)
    snapshot = cache_model(cache, ["config.json"])
    run("eval", *RUN).refused("model.safetensors is missing", DOWNLOAD)

    first, *others = read_safetensors(REFERENCES / "tied" / "model.safetensors").items()
    index = {first[0]: "1.safetensors"} | {name: "2.safetensors" for name, _ in others}
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    write_safetensors(snapshot / "1.safetensors", dict([first]))
    run("train", *RUN).refused("2.safetensors is missing", DOWNLOAD)
    write_safetensors(snapshot / "2.safetensors", dict(others))
    run("train", *RUN, "--save", "saved").ok()

    (snapshot / "2.safetensors").unlink()  # a checkpoint has its own weights
    run("train", *RUN, "--load", "saved", "--train-iters", 2).ok()


def test_a_path_comes_first_and_only_org_slash_name_is_a_hub_name(run, tmp_path, cache):
    cache_model(cache, ["config.json"])
    (tmp_path / NAME).parent.mkdir()
    (tmp_path / NAME).symlink_to(REFERENCES / "tied")
    run("eval", *RUN).ok()
    for name in ("./tied", "../tied", "/tied", "a/b/c"):
        run("eval", *RUN, "--model", name).refused("a hub name (org/name) or a preset")


def test_a_preset_says_that_it_is_not_pretrained(run):
    flags = [*SMALL, "--train-iters", 1]
    assert "is not pretrained" in run("train", *flags, "--save", "saved").ok().out
    assert "is not pretrained" not in run("eval", *flags, "--load", "saved").ok().out
