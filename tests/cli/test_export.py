"""Hugging Face folders, out of `train` and out of checkpoints."""

import json
import shutil

import numpy as np
import pytest
from harness import REFERENCES, read_safetensors, reference_run, write_safetensors
from keeping import IN_PLACE, TRAINING, checkpoint, export, faulty, files_in, tensors_in

CARRIED = ("tokenizer.json", "tokenizer_config.json", "generation_config.json", "merges.txt")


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
    for file in CARRIED:
        (folder / file).write_bytes(f'{{"from": "{file}\r\n"}}'.encode() + b"\xff\0")
    return tensors


@pytest.mark.parametrize("name", ["tied", "untied", "qwen2", "qwen3", "mistral", "gpt2"])
def test_import_then_export_gives_the_same_bytes(run, tmp_path, name):
    tensors = source_folder(tmp_path / "source", name, ["BF16", "F16", "F32"])
    flags = [*TRAINING, "--model", "source", "--train-iters", 0]
    run("train", *flags, "--save", "saved", "--export", "first").ok()
    assert tensors_in(tmp_path / "first") == tensors
    source = files_in(tmp_path / "source")
    shutil.rmtree(tmp_path / "source")
    export(tmp_path, "--load", "saved", "--export", "second").ok()
    assert tensors_in(tmp_path / "second") == tensors
    for path, data in source.items():
        assert path.name not in CARRIED or (tmp_path / "second" / path).read_bytes() == data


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


@pytest.mark.parametrize("name", ["untied", "gpt2"])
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


@pytest.mark.parametrize("dtype", ["F16", "BF16"])
def test_trained_weights_round_to_nearest_even(run, tmp_path, dtype):
    source_folder(tmp_path / "source", "tied", [dtype])
    run("train", *TRAINING, "--model", "source", "--save", "saved", "--export", "hf").ok()
    master = tensors_in(checkpoint(tmp_path / "saved", 10))["embedding"][2]
    assert tensors_in(tmp_path / "hf")["model.embed_tokens.weight"][2] == narrowed(master, dtype)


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
