"""LoRA and frozen parameters: adapters in and out, merged exports, and checkpoints."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from harness import (
    REFERENCES,
    command_line,
    read_safetensors,
    reference_run,
    wait_until,
    write_safetensors,
)
from keeping import IN_PLACE, TRAINING, checkpoint, export, files_in, history, tensors_in

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
PRETRAINED = (*TRAINING, "--model", REFERENCES / "tied", "--train-iters", 4)
LORA = (*PRETRAINED, "--lora-rank", 2, "--lora-alpha", 6)


def arrays(tensors):
    return {k: np.frombuffer(v[2], np.float32).reshape(v[1]) for k, v in tensors.items()}


def loss_of(run, *flags, **options):
    data = ("--data-path", "tied", "--seq-length", 8, "--precision", "fp32")
    return run("eval", *data, *flags, **options).ok().record("summary.json")["val_loss"]


@pytest.mark.parametrize(
    ("name", "grid"),
    [("tied", []), ("gpt2", ["--tensor-parallel-size", 2]), ("gemma3-multimodal", [])],
)
def test_an_adapter_comes_from_peft_trains_as_there_and_goes_back(run, tmp_path, name, grid):
    _, flags = reference_run(name, tmp_path)
    source = REFERENCES / name / "lora"
    flags += ["--lora-adapter", source, "--export-adapter", "adapter", "--export", "merged"]
    losses = run("train", *flags, *grid, ranks=2).ok().column("loss")
    assert losses == pytest.approx(json.loads((source / "expected.json").read_text())["loss"], 1e-5)

    ours = arrays(tensors_in(tmp_path / "adapter"))
    assert ours.keys() == read_safetensors(source / WEIGHTS).keys()
    trained = arrays(read_safetensors(source / "trained.safetensors"))
    for key, values in ours.items():
        short = key.removeprefix("base_model.model.").replace("language_model.", "")
        np.testing.assert_allclose(values, trained[short], atol=1e-4)
    config, theirs = (
        json.loads((at / CONFIG).read_text()) for at in (tmp_path / "adapter", source)
    )
    for key in ("r", "lora_alpha", "use_rslora", "fan_in_fan_out"):
        assert config[key] == theirs[key]
    assert config["base_model_name_or_path"] == str(REFERENCES / name)
    assert not (tmp_path / "adapter" / "config.json").exists()

    scale = config["lora_alpha"] / config["r"] ** (0.5 if config["use_rslora"] else 1)
    base = arrays(read_safetensors(REFERENCES / name / "model.safetensors"))
    merged = arrays(tensors_in(tmp_path / "merged"))
    assert merged.keys() == base.keys()
    for key, values in base.items():
        module = key.removeprefix("language_model.").removesuffix(".weight")
        if f"{module}.lora_A.weight" not in trained:
            np.testing.assert_array_equal(merged[key], values)
            continue
        change = scale * trained[f"{module}.lora_B.weight"] @ trained[f"{module}.lora_A.weight"]
        expected = values + (change.T if config["fan_in_fan_out"] else change)
        np.testing.assert_allclose(merged[key], expected, atol=1e-3)
    assert not list((tmp_path / "merged").glob(".*"))


def test_the_checkpoint_the_adapter_and_the_merged_model_have_one_loss(run, tmp_path, device):
    reference_run("tied", tmp_path)
    outputs = ["--save", "saved", "--export", "merged", "--export-adapter", "adapter"]
    result = run("train", *LORA, "--precision=fp32", *outputs, device=device, ranks=2).ok()
    assert "LoRA      rank 2, alpha 6: 1,700 parameters" in result.out  # 2 x 2 x 425
    expected = loss_of(run, "--model", "merged")
    assert expected != pytest.approx(loss_of(run, "--model", REFERENCES / "tied"), abs=1e-3)
    for flags in (
        ["--load", "saved"],
        ["--model", REFERENCES / "tied", "--lora-adapter", "adapter"],
    ):
        assert loss_of(run, *flags, device=device) == pytest.approx(expected, abs=1e-5)
    run("eval", "--load=saved", "--lora-adapter=adapter", "--mock-data").refused("leave one out")
    export(tmp_path, "--load", "saved", "--export", "m2", "--export-adapter", "a2").ok()
    assert tensors_in(tmp_path / "m2") == tensors_in(tmp_path / "merged")
    assert tensors_in(tmp_path / "a2") == tensors_in(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("model", "tuning", "kept"),
    [
        (["--model", REFERENCES / "tied"], ["--lora-rank", 2], ".lora_"),
        (["--seed", 7], ["--freeze", "embedding, blocks.0,head"], "blocks.1."),
    ],
)
def test_a_checkpoint_holds_what_trains_and_needs_no_flag_to_go_on(
    run, tmp_path, model, tuning, kept
):
    steps = [*TRAINING[2:], "--train-iters", 4]
    first = [*TRAINING[:2], *steps, *model, *tuning]
    whole = run("train", *first, "--export", "whole").ok()
    run("train", *first, *IN_PLACE, "--exit-interval", 2).ok()
    assert all(kept in name for name in tensors_in(checkpoint(tmp_path / "saved", 2)))
    seed = model if "--seed" in model else []  # it also orders the data
    planned = run("plan", *steps, "--load", "saved", "--ranks", 2).ok()
    assert "parameters train, in" in planned.out
    resumed = run("train", *steps, *seed, *IN_PLACE, "--export", "resumed", ranks=2).ok()
    assert tuning[0] not in resumed.out
    assert history(tmp_path / "records") == history(whole.folder)
    assert tensors_in(tmp_path / "resumed") == tensors_in(tmp_path / "whole")


def test_brackets_hold_a_range_of_numbers(run):
    flags = ["--model", "llama-3.1-8b", "--ranks", 8, "--schedule", "1f1b"]
    adapted = run("plan", *flags, "--lora-rank=1", "--lora-targets=[8-15].*.o_proj", device="auto")
    assert f"{8 * 8192:,} parameters train, in 8 of the blocks" in adapted.ok().out
    frozen = run("plan", *flags, "--freeze", "blocks.[0-15],layers.3[0-1]", device="auto")
    assert "in 14 of the blocks" in frozen.ok().out


def test_frozen_random_weights_are_exported_as_they_were_drawn(run, tmp_path):
    run("train", *TRAINING, "--train-iters", 0, "--export", "start", "--export-dtype", "fp32").ok()
    run("train", *TRAINING, "--freeze", "lm_head,*.mlp", "--export", "end").ok()
    start, end = tensors_in(tmp_path / "start"), tensors_in(tmp_path / "end")
    for name in start:
        frozen = any(word in name for word in ("embed", "mlp", "post_attention"))
        assert (start[name] == end[name]) == frozen, name


def test_a_checkpoint_refuses_another_base_and_follows_a_moved_one(run, tmp_path):
    for name in ("base", "other"):
        shutil.copytree(REFERENCES / "tied", tmp_path / name)
    tensors = read_safetensors(tmp_path / "other" / "model.safetensors")
    dtype, shape, data = tensors["model.norm.weight"]
    tensors["model.norm.weight"] = (dtype, shape, bytes([data[0] ^ 1]) + data[1:])
    write_safetensors(tmp_path / "other" / "model.safetensors", tensors)
    run("train", *LORA, "--model", "base", "--save", "saved").ok()
    saved = files_in(tmp_path / "saved")

    again = [*LORA, "--load", "saved", "--train-iters", 5]
    run("train", *again, "--model", "other", ranks=2).refused("another base model", "other")
    run("train", *again, "--model", "other/config.json").refused("another base model", "random")
    run("train", *again, "--lora-alpha", 2).refused("rank 2 and scale 3", "rank 2 and scale 1")
    (tmp_path / "base").rename(tmp_path / "moved")
    export(tmp_path, "--load", "saved", "--export", "lost").refused("is gone; give --model")
    export(tmp_path, "--load=saved", "--export=wrong", "--model=other").refused("another base")
    export(tmp_path, "--load", "saved", "--export", "merged", "--model", "moved").ok()
    run("train", *again, "--model", "moved").ok()
    assert files_in(tmp_path / "saved") == saved


@pytest.mark.parametrize("tuning", [["--freeze", "embedding,blocks.0"], ["--lora-rank", 2]])
def test_what_trained_is_kept_if_the_base_goes_away_during_the_run(run, tmp_path, tuning):
    shutil.copytree(REFERENCES / "tied", tmp_path / "base")
    flags = [*PRETRAINED, "--model", "base", *tuning, "--link-delay-ms", 30]
    run("train", *flags, "--link-delay-ms", 0, "--export", "expected").ok()
    words = ["train", *flags, "--device=cpu", "--output-dir=records", "--export=merged"]
    with subprocess.Popen(command_line(words, 2), cwd=tmp_path, stderr=subprocess.PIPE) as job:
        wait_until((tmp_path / "records" / "run.flags").exists)
        (tmp_path / "base").rename(tmp_path / "moved")
        assert b"is gone" in job.communicate()[1]
    if "--lora-rank" in tuning:
        again = ["--model", "moved", "--lora-adapter", "merged/.adapter.partial", "--train-iters=0"]
        run("train", *TRAINING, *again, "--export", "merged").ok()
    assert tensors_in(tmp_path / "merged") == tensors_in(tmp_path / "expected")


def test_lora_does_not_start_from_a_checkpoint_of_all_weights(run):
    run("train", *PRETRAINED, "--save", "whole").ok()
    run("train", *LORA, "--load", "whole", "--finetune").refused(
        "all parameters", "eagerpipe export"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora-alpha", 2], "--lora-alpha needs --lora-rank"),
        (["--lora-rank", 2, "--lora-targets", "q_prj"], "the nearest are q_proj"),
        (["--lora-rank", 2, "--lora-targets", "lm_head"], "'lm_head' cannot have an adapter"),
        (["--model", REFERENCES / "tied" / "lora"], "give it as --lora-adapter"),
        (["--lora-dropout", 0.1], "there is no dropout"),
        (["--freeze", "q_proj"], "freeze all of them or none"),
        (["--freeze", "*"], "leaves nothing to train"),
        (["--freeze", "head", "--export-adapter", "a"], "needs a model that trains by LoRA"),
        (["--lora-rank", 2, "--export-adapter", "a", "--export", "./a/"], "need different folders"),
        (["--lora-rank", 2, "--export-adapter", REFERENCES / "tied"], "already holds config.json"),
        (["--lora-adapter", REFERENCES / "tied"], f"it has no {CONFIG}"),
        (["--lora-adapter", REFERENCES / "untied" / "lora"], "does not fit this model"),
        (["--lora-adapter", REFERENCES / "tied" / "lora", "--lora-rank", 4], "flags ask for"),
    ],
)
def test_bad_flags_are_refused(run, flags, message):
    run("train", *PRETRAINED, *flags).refused(message)


@pytest.mark.parametrize(
    "keys",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"alpha_pattern": {"q_proj": 1}},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"r": "3"},
        {"a_later_variant": 1},
    ],
)
def test_an_adapter_that_is_not_plain_lora_is_refused(run, tmp_path, keys):
    config = shutil.copytree(REFERENCES / "tied" / "lora", tmp_path / "adapter") / CONFIG
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))
    run("train", *PRETRAINED, "--lora-adapter", "adapter").refused(CONFIG, f"{next(iter(keys))} is")


def test_the_monitor_and_measured_costs_know_the_adapters(run, tmp_path):
    watch = {"wg_distribution": True, "param_distribution": True, "xy_distribution": True}
    (tmp_path / "watch.json").write_text(json.dumps(watch | {"format": "csv", "ops": ["norm"]}))
    flags = ["--lora-targets", "blocks.1.*.down", "--schedule", "auto", "--monitor", "watch.json"]
    result = run("train", *LORA, *flags, ranks=2).ok()
    text = "".join(path.read_text() for path in result.folder.rglob("grad_reduced*.csv"))
    assert "down_proj.lora_B" in text
    assert "q_proj" not in text
