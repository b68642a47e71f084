"""Mixtures of experts: balancing, records, checkpoints and plans."""

import json
import shutil

import numpy as np
import pytest
import readers
from harness import (
    PROGRAM,
    REFERENCES,
    ROOT,
    SMALL,
    output_of,
    read_safetensors,
    reference_run,
    write_safetensors,
)
from keeping import IN_PLACE, TRAINING, export, history, tensors_in

GLM = REFERENCES / "glm4-moe"
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def floats(tensor):
    return np.frombuffer(tensor[2], np.float32)


def test_losses_and_loads_match_transformers_and_are_in_the_report(run, tmp_path):
    expected, flags = reference_run("qwen3-moe", tmp_path)
    result = run("train", *flags, ranks=2).ok()
    assert result.column("loss") == pytest.approx(expected["loss"], abs=1e-5)
    assert result.column("aux_loss") == pytest.approx(expected["aux_loss"], abs=1e-5)
    layers = ("blocks.0.moe", "blocks.2.moe")
    loads = expected["expert_load"]
    assert result.column("expert_load") == [dict(zip(layers, step, strict=True)) for step in loads]
    assert result.column("expert_imbalance") == pytest.approx(
        [np.max(step) / np.mean(step) for step in loads]
    )
    with (
        readers.chromium() as browser,
        readers.opened(browser, result.folder / "report.html") as page,
    ):
        assert page.locator("#experts td:first-child").all_inner_texts() == list(layers)
        page.locator("#experts .bar > div").nth(1).hover()
        assert f"expert 1\n{loads[-1][0][1]} tokens" in page.inner_text("#tip")


@pytest.mark.parametrize(
    ("model", "line"),
    [
        (GLM / "config.json", "auxiliary loss x 0.0001, router bias update rate 0.001\n"),
        (GLM, "auxiliary loss x 0, router bias update rate 0\n"),
        (REFERENCES / "mixtral" / "config.json", "auxiliary loss x 0.01\n"),
    ],
)
def test_balancing_is_on_from_random_weights_alone(run, model, line):
    assert (
        f"Balance   {line}" in run("train", *SMALL, "--model", model, "--train-iters", 1).ok().out
    )


def test_balancing_that_a_model_cannot_have_is_refused(run):
    run("train", *SMALL, "--moe-aux-loss-coeff", 0.01).refused("no experts")
    rate = "--moe-router-bias-update-rate"
    run("train", *SMALL, "--model", REFERENCES / "mixtral", rate, 0.1).refused(
        "no router with a bias"
    )
    run("train", *SMALL, "--model", GLM, "--lora-rank", 2, rate, 0.1).refused("frozen")
    run("train", *SMALL, "--model", GLM, "--lora-rank", 2, "--lora-targets", "experts").refused(
        "routed experts take none"
    )
    dense = run("train", *SMALL, "--train-iters", 1, rate, 0, "--moe-aux-loss-coeff", 0).ok()
    assert "aux_loss" not in dense.metrics()[0]


def test_a_resumed_run_keeps_its_balancing_and_biases(run, tmp_path):
    flags = [*TRAINING, "--model", GLM / "config.json", "--precision", "bf16"]
    whole = run("train", *flags, "--export", "whole").ok()
    run("train", *flags, *IN_PLACE, "--exit-interval", 4, ranks=2).ok()
    run("train", *flags, *IN_PLACE).ok()
    assert history(tmp_path / "records") == history(whole.folder)
    export(tmp_path, "--load", "saved", "--export", "resumed").ok()
    tensors = tensors_in(tmp_path / "resumed")
    assert tensors == tensors_in(tmp_path / "whole")
    assert tensors[BIAS][0] == "F32"
    assert 0 < np.abs(floats(tensors[BIAS])).max() < 0.0101


def test_a_grid_saves_what_one_rank_loads(run, tmp_path):
    flags = [*TRAINING, "--model", GLM, "--moe-router-bias-update-rate", 0.01, "--train-iters", 2]
    run("train", *flags, "--export", "alone").ok()
    grid = ["--data-parallel-size", 2, "--tensor-parallel-size", 2, "--micro-batches", 2]
    run("train", *flags, *grid, "--save", "saved", "--export", "grid", ranks=4).ok()
    run("train", *flags, "--load", "saved", "--export", "loaded").ok()
    tensors = tensors_in(tmp_path / "grid")
    assert tensors == tensors_in(tmp_path / "loaded")
    for name, tensor in tensors_in(tmp_path / "alone").items():
        assert floats(tensors[name]) == pytest.approx(floats(tensor), abs=2e-4), name


def test_lora_leaves_experts_and_glms_extra_block_as_they_came(run, tmp_path):
    shutil.copytree(GLM, tmp_path / "base")
    before = read_safetensors(GLM / "model.safetensors")
    before["model.layers.2.eh_proj.weight"] = ("F32", [1, 2], bytes(range(8)))
    write_safetensors(tmp_path / "base" / "model.safetensors", before)
    run("train", *TRAINING, "--model", "base", "--lora-rank", 2, "--export", "merged").ok()
    after = tensors_in(tmp_path / "merged")
    changed = {name for name in before if after[name] != before[name]}
    adapted = ("self_attn", "shared_experts", "layers.0.mlp")
    assert changed == {
        n for n in before if n.endswith("_proj.weight") and any(a in n for a in adapted)
    }


@pytest.mark.gpu
def test_the_start_up_table_names_the_grouped_matmuls(run, tmp_path):
    config = json.loads((REFERENCES / "mixtral" / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"intermediate_size": 8, "head_dim": 16})
    )
    flags = [*SMALL, "--model", "config.json", "--train-iters", 2, "--precision", "fp8"]
    result = run("train", *flags, device="cuda").ok()
    assert "Grouped   matmuls by CUTLASS" in result.out
    assert "routed experts compute in bf16" in result.out
    assert result.column("loss") == pytest.approx(
        run("train", *flags).ok().column("loss"), abs=0.02
    )


@pytest.mark.parametrize(
    ("name", "ranks", "gpu"),
    [("pretrain-qwen3-30b-a3b", 8, "h100"), ("lora-qwen3-30b-a3b", 4, "rtx4090")],
)
def test_qwen3_30b_fits(tmp_path, name, ranks, gpu):
    flags = ROOT / "docs" / "examples" / f"{name}.flags"
    line = [PROGRAM, "plan", "--flagfile", flags, "--ranks", ranks, "--gpu", gpu, "--json"]
    assert json.loads(output_of(line, tmp_path))["fits"]
