"""Sequence slices, --keep-attention and YaRN, as users meet them."""

import csv
import json

import pytest
from harness import PROGRAM, REFERENCES, SMALL, execute, output_of, reference_run

SLICED = (*SMALL, "--train-iters", 2, "--sequence-slices", 4)
YARN = ("--rope-type", "yarn", "--rotary-scaling-factor", 4)
ONE_LONG_SAMPLE = ("--model", "tiny", "--mock-data", "--seq-length", 1024, "--micro-batches", 1)


def plan(folder, *flags):
    return json.loads(output_of([PROGRAM, "plan", "--json", *flags], folder))


def test_slices_match_transformers_and_show_in_the_records(run, tmp_path):
    expected, flags = reference_run("untied", tmp_path)
    cheaply = ("--sequence-slices", 8, "--recompute", "--keep-attention")
    result = run("train", *flags, *cheaply, ranks=2).ok()
    assert result.column("loss") == pytest.approx(expected["loss"], abs=1e-5)
    assert "16 tokens in 8 slices, in fp32, recomputed but for attention" in result.out
    assert result.record("summary.json")["settings"]["sequence_slices"] == 8
    events = result.record("trace.json")["traceEvents"]
    assert {e["args"]["slice"] for e in events if e.get("name") == "1B0.7"} == {7}


def test_a_planned_file_of_slices_trains_to_the_same_bits(run, tmp_path):
    plan(tmp_path, *SLICED, "--ranks", 2, "--schedule", "zb-h1", "--csv", "order.csv")
    alone = run("train", *SLICED, "--deterministic").ok()
    from_file = (*SMALL, "--train-iters", 2, "--deterministic", "--schedule", "order.csv")
    assert run("train", *from_file, ranks=2).ok().curve() == alone.curve()
    run("train", *from_file, "--sequence-slices", 2, ranks=2).refused("is for 4 slices")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sequence-slices", 3], "does not divide --seq-length 16; choose from 1, 2, 4, 8, 16"),
        (["--sequence-slices", 2, "--schedule", "interleaved"], "interleaved cannot take"),
        (["--keep-attention"], "--keep-attention needs --recompute"),
        (["--rotary-scaling-factor", 2], "needs --rope-type yarn"),
        (["--model", "llama-3.1-8b", *YARN], "already scaled, by llama3"),
        (["--model", "gpt2", *YARN], "has no RoPE"),
    ],
)
def test_what_cannot_run_is_refused(run, flags, message):
    run("train", *SMALL, *flags).refused(message)


def test_auto_slices_one_long_sample_and_plan_reads_its_costs(run, tmp_path):
    flags = (*ONE_LONG_SAMPLE, "--train-iters", 1)
    result = run("train", *flags, "--schedule", "auto", ranks=2).ok()
    slices = result.record("costs.json")["sequence_slices"]
    assert slices > 1
    assert f"It chose {slices} slices" in result.out
    planned = plan(tmp_path, *flags, "--ranks=2", "--device=cpu", "--costs-from", result.folder)
    assert planned["sequence_slices"] == slices


@pytest.mark.slow
def test_auto_falls_back_to_whole_samples_where_cudnn_takes_no_slices(run, tmp_path):
    flags = ("--model=smollm2-135m", "--seq-length=16384", "--micro-batches=1", "--mock-data")
    flags += ("--schedule=auto",)
    assert plan(tmp_path, *flags, "--ranks", 2)["sequence_slices"] > 1
    without_cudnn = {"settings": "no-cudnn,memory-mib=40000", "ranks": 2}
    run.emulated("train", *flags, **without_cudnn).refused("attention would take the plain kernel")
    named = run.emulated("train", *flags, "--sequence-slices", 8, **without_cudnn)
    named.refused("attention over sequence slices would take")


def test_plan_ranks_slices_beside_the_grids(tmp_path):
    flags = ("--model", "llama-3.1-8b", "--seq-length", 131072, "--global-batch-size", 8)
    planned = plan(tmp_path, *flags, "--ranks", 8, "--gpu", "h100-pcie")
    best, *others = planned["grids"]
    assert best["sequence_slices"] > 1
    assert f"--sequence-slices {best['sequence_slices']}" in planned["best"]["command"]
    assert any(grid["fits"] and grid["sequence_slices"] == 1 for grid in others)


def test_the_monitor_reads_slices_as_their_samples(run, tmp_path):
    wanted = {"xy_distribution": True, "monitor_mbs_grad": True, "recording_l2_features": True}
    wanted |= {"all_xy": True, "format": "csv", "ops": ["norm", "max"], "ndigits": 9}
    (tmp_path / "monitor.json").write_text(json.dumps(wanted))

    def readings(*flags):
        result = run("train", *SMALL, "--train-iters", 1, "--monitor", "monitor.json", *flags).ok()
        files = sorted(result.folder.rglob("*.csv"))
        return [cell for path in files for row in csv.reader(path.open()) for cell in row]

    def number(cell):
        try:
            return pytest.approx(float(cell), rel=1e-3, abs=1e-7)
        except ValueError:
            return cell

    whole = [number(cell) for cell in readings()]
    assert len(whole) > 1000
    sliced = readings("--sequence-slices", 4)
    assert [
        c if isinstance(w, str) else float(c) for c, w in zip(sliced, whole, strict=True)
    ] == whole


def test_yarn_flags_give_the_model_that_transformers_has(run, tmp_path):
    expected, flags = reference_run("olmo3", tmp_path)
    plain = tmp_path / "plain"
    plain.mkdir()
    (plain / "model.safetensors").symlink_to(REFERENCES / "olmo3" / "model.safetensors")
    config = json.loads((REFERENCES / "olmo3" / "config.json").read_text())
    config["rope_parameters"]["full_attention"] = {"rope_type": "default", "rope_theta": 30.0}
    (plain / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 64}))
    result = run("train", *flags, "--model", plain, *YARN, "--save", "saved", "--export", "long")
    assert result.ok().column("loss") == pytest.approx(expected["loss"], abs=1e-5)
    exported = json.loads((tmp_path / "long" / "config.json").read_text())
    assert exported["max_position_embeddings"] == 256
    scaling = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    assert exported["rope_scaling"] == scaling
    # The flags change nothing in a model that has them already.
    more = ("--load", "saved", "--train-iters", 4)
    run("train", *flags, "--model", "long", *YARN, *more).ok()


def test_yarn_added_to_a_checkpoint_reaches_its_exports(run, tmp_path):
    one_step = (*SMALL[2:], "--train-iters", 1)
    run("train", *one_step, "--model", REFERENCES / "qwen3", "--save", "short").ok()
    run("train", *one_step, "--load", "short", "--finetune", *YARN, "--export", "long").ok()
    config = json.loads((tmp_path / "long" / "config.json").read_text())
    assert (config["rope_scaling"]["factor"], config["max_position_embeddings"]) == (4, 1024)


def test_an_adapter_that_would_lose_yarn_is_refused(run, tmp_path):
    flags = (*SMALL, "--model", REFERENCES / "qwen3", "--lora-rank", 2, *YARN, "--train-iters", 1)
    run("train", *flags, "--export-adapter", "adapter").refused("would lose --rope-type yarn")
    run("train", *flags, "--save", "saved").ok()
    done = execute([PROGRAM, "export", "--load", "saved", "--export-adapter", "adapter"], tmp_path)
    assert "would lose --rope-type yarn" in done.stderr
