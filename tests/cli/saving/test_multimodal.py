"""A multimodal folder: its text model trains, and its other tensors reach the export untouched."""

import json
import shutil

import pytest
from harness import REFERENCES, read_safetensors, reference_run, write_safetensors
from keeping import IN_PLACE, checkpoint, export, history, tensors_in

NAME = "gemma3-multimodal"
GRID = ("--tensor-parallel-size", 2)


def others(tensors):
    found = {name: tensor for name, tensor in tensors.items() if "language_model" not in name}
    assert any("vision_tower" in name for name in found)
    assert any("multi_modal_projector" in name for name in found)
    return found


@pytest.fixture
def source(tmp_path):
    folder = shutil.copytree(
        REFERENCES / NAME,
        tmp_path / "source",
        ignore=shutil.ignore_patterns("gradients.*", "trained.*"),
    )
    (folder / "preprocessor_config.json").write_text('{"size": 4}')
    return folder


def test_the_other_tensors_outlive_the_source_and_keep_their_type(run, tmp_path, source):
    expected, flags = reference_run(NAME, tmp_path)
    before = tensors_in(source)
    run("train", *flags, *IN_PLACE, "--model", source, "--exit-interval", 1, *GRID, ranks=4).ok()
    shutil.rmtree(source)
    run("train", *flags[2:], *IN_PLACE, "--export", "hf", "--export-dtype", "bf16", ranks=2).ok()
    losses = [line["loss"] for line in history(tmp_path / "records")]
    assert losses == pytest.approx(expected["loss"], abs=1e-5)
    after = tensors_in(tmp_path / "hf")
    assert after.keys() == before.keys()
    assert others(after) == others(before)
    assert after["language_model.model.norm.weight"][0] == "BF16"
    assert (tmp_path / "hf" / "preprocessor_config.json").read_text() == '{"size": 4}'
    config = json.loads((tmp_path / "hf" / "config.json").read_text())
    assert config["architectures"] == ["Gemma3ForConditionalGeneration"]
    assert config["vision_config"]["patch_size"] == 2
    assert config["text_config"]["rope_local_base_freq"] == 20  # for transformers 4


def test_the_names_that_transformers_has_in_memory_are_read_and_kept(run, tmp_path, source):
    expected, flags = reference_run(NAME, tmp_path)
    tensors = {
        "model." + name.replace("language_model.model.", "language_model."): tensor
        for name, tensor in read_safetensors(source / "model.safetensors").items()
    }
    write_safetensors(source / "model.safetensors", tensors)
    result = run("train", *flags, "--model", source, "--export", "hf").ok()
    assert result.column("loss") == pytest.approx(expected["loss"], abs=1e-5)
    assert tensors_in(tmp_path / "hf").keys() == tensors.keys()


def test_damage_to_them_in_a_checkpoint_is_found(run, tmp_path, source):
    _, flags = reference_run(NAME, tmp_path)
    run("train", *flags, "--save", "saved", "--save-interval", 1).ok()
    file = checkpoint(tmp_path / "saved", 3) / "passed-through.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    done = export(tmp_path, "--load", "saved", "--export", "hf").ok()
    assert "passed-through.safetensors does not match" in done.out
    assert others(tensors_in(tmp_path / "hf")) == others(tensors_in(source))


def test_its_config_alone_gives_the_text_model(run, tmp_path, source):
    _, flags = reference_run(NAME, tmp_path)
    run("train", *flags, "--model", source / "config.json", "--export", "hf").ok()
    config = json.loads((tmp_path / "hf" / "config.json").read_text())
    assert (config["model_type"], config["hidden_size"]) == ("gemma3_text", 16)
    assert tensors_in(tmp_path / "hf").keys() == tensors_in_text_model()


def tensors_in_text_model():
    return read_safetensors(REFERENCES / "gemma3" / "model.safetensors").keys()
