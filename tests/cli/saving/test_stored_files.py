"""Files that released versions wrote. Never write them again."""

import json
import shutil

import numpy as np
import pytest
from harness import ROOT, command_line, output_of, read_safetensors, reference_run
from keeping import IN_PLACE, checkpoint, export, history, steps_in, tensors_in

VERSION_1, VERSION_2, VERSION_3, VERSION_4 = (
    ROOT / "tests" / f"checkpoint-v{number}" for number in (1, 2, 3, 4)
)
RECORDS = ROOT / "tests" / "records-v1"
# Versions 2 and 3 are step 3 of an epoch of this data, at data-parallel size 2.
# 0.1.0 went on as below.
CHAT = ("--data-path", RECORDS / "tokens" / "chat", "--seq-length", 32, "--deterministic")
LOSSES = [3.3919358253479004, 3.37188813903115, 3.508120131492615]
RATES = [0.004109423525312736, 0.001859423525312735, 0.001]


def test_a_version_1_checkpoint_still_opens(run, tmp_path):
    """It is the first step of the tied reference run."""
    expected, flags = reference_run("tied", tmp_path)
    resumed = run("train", *flags, "--load", VERSION_1).ok()
    assert resumed.column("loss") == pytest.approx(expected["loss"][1:], abs=1e-5)
    export(tmp_path, "--load", VERSION_1, "--export", "hf").ok()
    masters = tensors_in(checkpoint(VERSION_1, 1))
    assert tensors_in(tmp_path / "hf")["model.embed_tokens.weight"] == masters["embedding"]


@pytest.mark.parametrize("version", [VERSION_2, VERSION_3])
def test_a_checkpoint_continues_on_its_token_files(run, tmp_path, version):
    shutil.copytree(version, tmp_path / "saved")
    flags = [*CHAT, *IN_PLACE, "--micro-batches", 2, "--save-interval", 1, "--export", "hf"]
    result = run("train", *flags).ok()
    lines = history(tmp_path / "records")
    assert [line["loss"] for line in lines] == pytest.approx(LOSSES, abs=1e-5)
    assert [line["lr"] for line in lines] == RATES
    assert [line["consumed_tokens"] for line in lines] == [256, 320, 384]
    assert steps_in(tmp_path / "saved") == [4, 5, 6]  # it kept three
    assert "does not record its chat template" in result.err
    assert "chat_template" in json.loads((tmp_path / "hf" / "tokenizer_config.json").read_text())


def test_a_version_4_checkpoint_still_opens(run, tmp_path):
    """It is the first step of the multimodal reference run."""
    expected, flags = reference_run("gemma3-multimodal", tmp_path)
    resumed = run("train", *flags[2:], "--load", VERSION_4, "--export", "hf").ok()
    assert resumed.column("loss") == pytest.approx(expected["loss"][1:], abs=1e-5)
    assert (
        tensors_in(tmp_path / "hf").keys()
        == read_safetensors(flags[1] / "model.safetensors").keys()
    )


def test_a_version_4_checkpoint_of_lora_still_knows_its_base(run, tmp_path):
    """It is the first step of PEFT's run on the tied reference model."""
    _, flags = reference_run("tied", tmp_path)
    expected = json.loads((flags[1] / "lora" / "expected.json").read_text())
    resumed = run("train", *flags, "--load", ROOT / "tests" / "checkpoint-v4-lora").ok()
    assert resumed.column("loss") == pytest.approx(expected["loss"][1:], abs=1e-5)


def test_an_old_checkpoint_learns_which_layers_have_a_window(run):
    """Its manifest says all, and its config.json the second of two."""
    saved = ROOT / "tests" / "checkpoint-v3-windows"
    flags = ["--load", saved, "--mock-data", "--seq-length", 4, "--train-iters", 2]
    run("train", *flags, "--model", checkpoint(saved, 1) / "model" / "config.json").ok()


def test_the_rate_of_a_version_2_checkpoint_goes_on_under_another_batch(run):
    rates = run("train", *CHAT, "--load", VERSION_2, "--micro-batches", 1).ok().column("lr")
    done = 2 / 5 + 3 / 5 * np.arange(1, 7) / 6  # two of its five steps of decay are behind
    assert rates == pytest.approx(0.001 + 0.009 * (1 + np.cos(np.pi * done)) / 2)


def test_an_export_of_a_version_2_run_is_still_its_own(run, tmp_path):
    shutil.copytree(VERSION_2, tmp_path / "saved")
    export(tmp_path, "--load", "saved", "--export", "hf").ok()
    manifest = json.loads((checkpoint(VERSION_2, 3) / "manifest.json").read_text())
    origin = tmp_path / "hf" / "eagerpipe.json"
    origin.write_text(json.dumps({"run": manifest["run"], "step": 3}))
    run("train", *CHAT, *IN_PLACE, "--micro-batches", 2, "--export", "hf").ok()
    assert json.loads(origin.read_text())["step"] == 6


def test_version_1_costs_and_profiles_still_open(run, tmp_path):
    model = checkpoint(VERSION_2, 3) / "model" / "config.json"
    flags = ["--model", model, "--ranks", 2, "--seq-length", 16, "--micro-batches", 2, "--json"]
    plan = json.loads(run("plan", *flags, "--costs-from", RECORDS / "run").ok().out)
    costs = json.loads((RECORDS / "run" / "costs.json").read_text())
    assert 2 * costs["latency_ms"] < plan["step_ms"] < 5 * costs["latency_ms"]
    output_of(command_line(["report", RECORDS / "run", "--output-dir", tmp_path]), tmp_path)
    profile = json.loads((RECORDS / "run" / "profile.json").read_text())
    assert str(profile["started_unix_s"]) in (tmp_path / "report.html").read_text()
