"""Hugging Face folders, out of `train` and out of checkpoints."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import REFERENCES, read_safetensors, reference_run, write_safetensors
from keeping import IN_PLACE, TRAINING, checkpoint, export, faulty, files_in, tensors_in

CARRIED = (
    *("tokenizer.json", "tokenizer_config.json", "generation_config.json", "merges.txt"),
    *("additional_chat_templates/tools.jinja", "tekken.json", "spiece.model", "qwen.tiktoken"),
)
DTYPE_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
LEFT_BEHIND = ("notes.txt", "hf_token", "tokenizer_data.bin")


def narrowed(data, dtype):
    """FP32 bytes, rounded to nearest even."""
    if dtype == "BF16":
        bits = np.frombuffer(data, np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).tobytes()
    return (
        np.frombuffer(data, np.float32)
        .astype({"F16": np.float16, "F32": np.float32}[dtype])
        .tobytes()
    )


def source_folder(folder, name, dtypes):
    """A reference model whose tensors take the dtypes in turn, with a tokenizer's files."""
    folder.mkdir()
    shutil.copy(REFERENCES / name / "config.json", folder)
    tensors = read_safetensors(REFERENCES / name / "model.safetensors")
    for index, (key, (_, shape, data)) in enumerate(tensors.items()):
        dtype = dtypes[index % len(dtypes)]
        tensors[key] = (dtype, shape, narrowed(data, dtype))
    write_safetensors(folder / "model.safetensors", tensors)
    for file in CARRIED + LEFT_BEHIND:
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(f'{{"from": "{file}\r\n"}}'.encode() + b"\xff\0")
    return tensors


@pytest.mark.parametrize(
    "name",
    [
        *("tied", "untied", "qwen2", "qwen3", "mistral", "gpt2", "gemma3", "gemma3-multimodal"),
        *("phi3-long", "olmo2", "olmo3", "smollm3", "granite"),
        *("qwen3-moe", "qwen2-moe", "mixtral", "packed-olmoe", "granite-moe", "glm4-moe"),
    ],
)
def test_import_then_export_gives_the_same_bytes(run, tmp_path, name):
    tensors = source_folder(tmp_path / "source", name, ["BF16", "F16", "F32"])
    flags = [*TRAINING, "--model", "source", "--train-iters", 0]
    run("train", *flags, "--save", "saved", "--export", "first").ok()
    assert tensors_in(tmp_path / "first") == tensors
    source = files_in(tmp_path / "source")
    shutil.rmtree(tmp_path / "source")
    export(tmp_path, "--load", "saved", "--export", "second").ok()
    assert tensors_in(tmp_path / "second") == tensors
    second = files_in(tmp_path / "second")
    assert all(second[Path(name)] == source[Path(name)] for name in CARRIED)
    assert not any(Path(name) in second for name in LEFT_BEHIND)


@pytest.mark.parametrize(("name", "prefix"), [("tied", ""), ("gpt2", ""), ("gpt2", "transformer.")])
def test_a_tied_file_may_hold_the_head_alone(run, tmp_path, name, prefix):
    tensors = source_folder(tmp_path / "source", name, ["F32"])
    tensors = {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
    stored = {"lm_head.weight" if "wte" in k or "embed" in k else k: v for k, v in tensors.items()}
    write_safetensors(tmp_path / "source" / "model.safetensors", stored)
    run("train", *TRAINING, "--model", "source", "--train-iters", 0, "--export", "hf").ok()
    assert tensors_in(tmp_path / "hf") == tensors


def test_published_gpt2_names_and_a_stored_tied_head_come_back(run, tmp_path):
    expected, flags = reference_run("gpt2", tmp_path)
    tensors = source_folder(tmp_path / "source", "gpt2", ["F32"])
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    tensors["lm_head.weight"] = tensors["wte.weight"]
    masks = {
        "h.0.attn.bias": ("BOOL", [1, 1, 2, 2], b"\1\0\1\1"),
        "h.1.attn.masked_bias": ("F32", [], bytes(4)),
    }
    write_safetensors(tmp_path / "source" / "model.safetensors", tensors | masks)
    flags += ["--model", "source"]
    assert run("train", *flags).ok().column("loss") == pytest.approx(expected["loss"], abs=1e-5)
    run("train", *flags, "--train-iters", 0, "--export", "hf").ok()
    assert tensors_in(tmp_path / "hf") == tensors


@pytest.mark.parametrize("name", ["untied", "gpt2", "phi3-long"])
def test_a_pipeline_exports_the_weights_that_transformers_trained(run, tmp_path, device, name):
    expected, flags = reference_run(name, tmp_path)
    run("train", *flags, "--export", "hf", "--save", "saved", ranks=3, device=device).ok()
    exported, trained = (
        tensors_in(tmp_path / "hf"),
        read_safetensors(REFERENCES / name / "trained.safetensors"),
    )
    assert exported.keys() == read_safetensors(REFERENCES / name / "model.safetensors").keys()
    for key, (dtype, shape, data) in exported.items():
        assert (dtype, shape) == trained[key][:2]
        errors = np.abs(
            np.frombuffer(data, np.float32) - np.frombuffer(trained[key][2], np.float32)
        )
        # Adam makes whole steps of gradients that are only rounding, such as a key bias's.
        assert np.median(errors) < expected["lr"] / 100, key
    export(tmp_path, "--load", "saved", "--export", "again").ok()
    assert tensors_in(tmp_path / "again") == exported


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("source", "flags", "dtype"),
    [
        ("BF16", ("--precision", "fp32"), "F32"),
        ("BF16", ("--precision", "bf16"), "BF16"),
        ("F16", ("--precision", "bf16"), "BF16"),
        ("F32", ("--precision", "bf16"), "F32"),
        ("BF16", ("--export-dtype", "fp16"), "F16"),
        ("F32", ("--export-dtype", "BF16"), "BF16"),
        ("BF16", ("--precision", "bf16", "--export-dtype", "fp32"), "F32"),
    ],
)
def test_an_export_holds_the_weights_that_the_run_computed_with(
    run, tmp_path, source, flags, dtype
):
    source_folder(tmp_path / "source", "tied", [source])
    run("train", *TRAINING, *flags, "--model", "source", "--save", "saved", "--export", "hf").ok()
    master = tensors_in(checkpoint(tmp_path / "saved", 10))["embedding"][2]
    exported = tensors_in(tmp_path / "hf")
    assert exported["model.embed_tokens.weight"][::2] == (dtype, narrowed(master, dtype))
    assert config_in(tmp_path / "hf")["dtype"] == DTYPE_NAMES[dtype]
    asked = flags[-2:] if "--export-dtype" in flags else ()
    export(tmp_path, "--load", "saved", "--export", "again", *asked).ok()
    assert tensors_in(tmp_path / "again") == exported


def test_weights_past_the_range_of_fp16_are_not_exported_as_infinities(run, tmp_path):
    flags = ["--train-iters", 1, "--lr", 1e7, "--export", "hf", "--export-dtype", "fp16"]
    assert "past the range of fp16" in run("train", *TRAINING, *flags).err
    assert not (tmp_path / "hf" / "config.json").exists()


def test_the_config_allows_the_longest_length_that_was_trained(run, tmp_path):
    limit = config_in(REFERENCES / "tied")["max_position_embeddings"]
    flags = [*TRAINING, "--micro-batches", 1, "--train-iters", 1]
    run("train", *flags, "--seq-length", limit + 8, "--save", "long", "--export", "hf").ok()
    run("train", *flags, "--load", "long", "--finetune", "--export", "later").ok()
    run("train", *flags, "--export", "short").ok()
    limits = [config_in(tmp_path / n)["max_position_embeddings"] for n in ("hf", "later", "short")]
    assert limits == [limit + 8, limit + 8, limit]


def test_a_finished_export_is_left_alone_and_a_fork_is_refused(run, tmp_path):
    flags = [*TRAINING, "--export", "hf", "--save-interval", 5]
    run("train", *flags, *IN_PLACE).ok()
    shutil.copytree(checkpoint(tmp_path / "saved", 5), checkpoint(tmp_path / "fork", 5))
    (tmp_path / "hf" / "config.json").write_text('{"edited": true}')
    before = files_in(tmp_path / "hf")
    assert "left as it is" in run("train", *flags, *IN_PLACE, ranks=2).ok().out
    run("train", *flags, *IN_PLACE[:4], "--export-dtype", "fp16").refused("for this --export-dtype")
    fork = ["--load", "fork", "--save", "fork", "--lr", 0.5]
    run("train", *flags, *fork).refused("a step 10 that is not behind this run")
    run("train", *TRAINING, *fork, "--train-iters", 12).ok()
    run("train", *flags, *fork, "--train-iters", 13).refused("already holds")
    assert files_in(tmp_path / "hf") == before
    run("train", *flags, *IN_PLACE, "--train-iters", 11).ok()
    assert json.loads((tmp_path / "hf" / "eagerpipe.json").read_text())["step"] == 11


@pytest.mark.parametrize("model", ["tiny", REFERENCES / "untied" / "config.json"])
def test_random_weights_export_in_bf16_with_a_config_that_repeats_the_loss(run, tmp_path, model):
    flags = [*TRAINING, "--precision", "bf16", "--train-iters", 1, "--lr", 0]
    first = run("train", *flags, "--model", model, "--export", "hf").ok()
    assert {dtype for dtype, _, _ in tensors_in(tmp_path / "hf").values()} == {"BF16"}
    assert b'"__metadata__":{"format":"pt"}' in (tmp_path / "hf" / "model.safetensors").read_bytes()
    config = json.loads((tmp_path / "hf" / "config.json").read_text())
    assert config["dtype"] == config["torch_dtype"] == "bfloat16"
    assert "rope_parameters" not in config
    assert run("train", *flags, "--model", "hf").ok().curve() == first.curve()


def test_no_other_model_is_overwritten(run, tmp_path):
    source_folder(tmp_path / "source", "tied", ["F32"])
    run("train", *TRAINING, "--save", "saved", "--export", "hf").ok()
    before = files_in(tmp_path / "source"), files_in(tmp_path / "hf")
    run("train", *TRAINING, "--export", "hf").refused("hf already holds a model's config.json")
    run("train", *TRAINING, "--load", "saved", "--export", "hf").refused("already holds")
    run("train", *TRAINING, "--model", "source", "--export", "source").refused("already holds")
    export(tmp_path, "--load", "saved", "--export", "source").refused("already holds")
    export(tmp_path, "--load", "source", "--export", "new").refused("holds no good checkpoint")
    export(tmp_path, "--load", "saved").refused("needs --load")
    assert (files_in(tmp_path / "source"), files_in(tmp_path / "hf")) == before


@pytest.mark.parametrize(
    ("fault", "path"), [("full", "model.safetensors"), ("kill", "partial/config.json")]
)
def test_an_interrupted_export_does_not_load_and_can_be_repeated(run, tmp_path, fault, path):
    flags = [*TRAINING, *IN_PLACE, "--export", "hf"]
    assert run("train", *flags, wrapper=faulty(fault, path=path, at=3)).code != 0
    assert not (tmp_path / "hf" / "config.json").exists()
    run("train", *flags).ok()
    run("train", *TRAINING, "--export", "unbroken").ok()
    assert tensors_in(tmp_path / "hf") == tensors_in(tmp_path / "unbroken")
