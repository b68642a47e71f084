"""The monitor's numbers against PyTorch's, from tests/reference/make_monitor_reference.py."""

import json
import math
from collections import defaultdict

import numpy as np
import pytest
from harness import REFERENCES, ROOT, read_safetensors, reference_run, write_megatron
from keeping import checkpoint, tensors_in
from watching import EVERYTHING, GRID, events, read_csv, table, watch

ADAMS = ("mg_direction", "exp_avg", "exp_avg_sq", "update", "ratio", "param_updated")
HOOKS = ("linear_hook", "attention_hook", "moe_router_weight_hook", "moe_router_logit_hook")
EVALUATING = ("--split", "9,1", "--eval-interval", 1, "--eval-iters", 1)


def expect_close(row, expected):
    count = math.prod(json.loads(expected["shape"]))
    assert (row["shape"], row["dtype"]) == (expected["shape"], "float32")
    if expected["kind"] == "mg_direction":
        assert float(row["mg_direction"]) == pytest.approx(float(expected["mean"]), abs=1e-5)
        return
    tolerance = (1e-3 if expected["kind"] in ADAMS else 1e-4) * float(expected["norm"])
    for key, scale in (("norm", 1), ("min", 0.2), ("max", 0.2), ("mean", count**-0.5)):
        assert float(row[key]) == pytest.approx(float(expected[key]), abs=tolerance * scale), key
    assert float(row["zeros"]) == pytest.approx(float(expected["zeros"]), abs=1.1 / count)
    assert row["nans"] == "0"


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("untied", None, ()),
        ("qwen3", 3, ("--schedule", "interleaved", "--recompute")),
        ("gpt2", 2, ("--schedule", "zb-h1", "--deterministic")),
        ("untied", 8, (*GRID, "--micro-batches", 2, "--schedule", "zb-v", "--deterministic")),
        ("gpt2", 8, (*GRID, "--micro-batches", 1)),
        ("gemma3", 2, ("--schedule", "zb-h1", "--deterministic")),
        ("olmo3", 2, ("--tensor-parallel-size", 2, "--recompute")),
    ],
)
@pytest.mark.slow
def test_every_statistic_matches_pytorch(run, tmp_path, device, name, ranks, layout):
    _, flags = reference_run(name, tmp_path)
    monitor = watch(tmp_path, **EVERYTHING, eps=1e-3)
    result = run("train", *flags, *layout, *monitor, ranks=ranks, device=device).ok()
    micro_batches = result.record("summary.json")["settings"]["micro_batches"]
    reference = read_csv(REFERENCES / name / "monitor.csv")
    found = defaultdict(list)
    for kind in {expected["kind"] for expected in reference}:
        for row in table(result.folder, kind):
            micro = row.get("micro_step", "")
            in_step = micro and str(int(row["replica"]) * micro_batches + int(micro))
            found[kind, row["name"], row["step"], in_step].append(row)

    curves = events(result.folder)
    for expected in reference:
        kind, tensor, step, micro = key = tuple(expected.values())[:4]
        if kind in ADAMS and tensor.endswith("c_attn.bias"):
            continue  # softmax ignores the key's bias, so Adam amplifies rounding noise there
        if kind == "grad_unreduced" and (int(micro) >= micro_batches or len(found[key]) == 2):
            continue  # partial over data- or tensor-parallel ranks: the next test adds those up
        (row,) = found[key]
        expect_close(row, expected)
        if expected["bins"]:
            (event,) = (e for e in curves.Histograms(f"{kind}/{tensor}") if e.step == int(step))
            moved = np.subtract(event.histogram_value.bucket, json.loads(expected["bins"]))
            assert np.abs(moved).sum() <= 2

    # A curve covers the step's micro-batches.
    logits = [float(r["norm"]) for r in reference if r["name"] == "head.out.output"]
    points = curves.Scalars("actv/head.out.output/norm")
    assert [point.step for point in points] == [1, 2, 3]
    assert points[0].value == pytest.approx(math.hypot(*logits[::2]), rel=1e-4)
    assert table(result.folder, "mg_direction")[0]["mg_direction"] == "1"


def expect_norms(rows, path):
    """A row for each tensor of a safetensors file, and no other."""
    tensors = read_safetensors(path)
    assert {r["name"]: json.loads(r["shape"]) for r in rows} == {
        n: t[1] for n, t in tensors.items()
    }
    for row in rows:
        norm = np.linalg.norm(np.frombuffer(tensors[row["name"]][2], np.float32))
        assert float(row["norm"]) == pytest.approx(norm, rel=1e-4), row["name"]


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("gpt2", 4, ("--tensor-parallel-size", 2, "--recompute")),
        ("packed-gemma3", None, ("--reset-attention-mask",)),
        ("granite-moe", 4, (*GRID, "--micro-batches", 1)),
        ("glm4-moe", 2, ("--tensor-parallel-size", 2)),
        ("qwen2-moe", None, ("--freeze", "embed_tokens,experts")),
    ],
)
def test_l2_features_match_pytorch(run, tmp_path, device, name, ranks, layout):
    repeated, flags = reference_run(name, tmp_path)
    if "positions" in repeated:
        starts = np.flatnonzero(np.ravel(repeated["positions"]) == 0)
        tokens = np.ravel(repeated["inputs"])
        write_megatron(tmp_path / name, tokens, lengths=list(np.diff([*starts, len(tokens)])))
    keys = {"recording_l2_features": True, "wg_distribution": True, "param_distribution": True}
    words = (*flags, *layout, *watch(tmp_path, **keys), "--train-iters", 1)
    folder = run("train", *words, ranks=ranks, device=device).ok().folder

    def key(kind, row):
        micro = row.get("micro_step")  # only one of a micro-batch and a replica can be above 0
        return kind, row["name"], row["shape"], micro and int(micro) + int(row.get("replica", 0))

    rows = [(key(kind, {"micro_step": ""} | r), r) for kind in HOOKS for r in table(folder, kind)]
    reference = read_csv(REFERENCES / name / "features.csv")
    expected = {key(row["kind"], row): json.loads(row["values"]) for row in reference}
    assert sorted(found for found, _ in rows) == sorted(expected)
    points = defaultdict(list)
    for found, row in rows:
        for column, value in expected[found].items():
            assert float(row[column]) == pytest.approx(value, rel=1e-4, abs=1e-6), (found, column)
            points[f"{found[0]}/{row['name']}/{column}"].append(value)
    curves = events(folder)
    for tag, values in points.items():
        assert curves.Scalars(tag)[0].value == pytest.approx(np.mean(values), rel=1e-4, abs=1e-6)

    # Stacked experts, a router's padding and its bias, in the other kinds.
    if name in ("granite-moe", "glm4-moe"):
        expect_norms(table(folder, "param_origin"), REFERENCES / name / "model.safetensors")
    if name == "granite-moe":
        expect_norms(table(folder, "grad_reduced"), REFERENCES / name / "gradients.safetensors")


def sums(rows, key):
    """Of all elements, by `key`."""
    totals = defaultdict(float)
    for row in rows:
        totals[key(row)] += float(row["mean"]) * math.prod(json.loads(row["shape"]))
    return totals


def test_what_ranks_exchange_adds_up(run, tmp_path, device):
    _, flags = reference_run("gpt2", tmp_path)
    monitor = watch(tmp_path, **EVERYTHING | {"monitor_mbs_grad": False, "wg_distribution": True})
    words = (*flags, *GRID, *monitor, "--micro-batches", 1, "--train-iters", 1)
    folder = run("train", *words, ranks=8, device=device).ok().folder
    exchanged = table(folder, "cc")

    def of(*operations):
        return [row for row in exchanged if row["operation"] in operations]

    def close_to(totals):
        assert totals
        return pytest.approx(totals, rel=1e-5, abs=1e-5)

    def name(row):
        return row["name"]

    def message(row):
        place = int(row["rank"]) % 4, row["operation"].split(".")[0], row["micro_step"]
        return *place, row["shape"], row["min"], row["max"], row["norm"]

    sent, received = of("forward.send", "backward.send"), of("forward.recv", "backward.recv")
    # An activation, the tied weight, and their gradients.
    # Of the last, data-parallel rank 1 has only padding.
    assert len(sent) == 4 * 3 + 2
    assert sorted(map(message, sent)) == sorted(map(message, received))

    unreduced = sums(table(folder, "grad_unreduced"), name)
    assert sums(of("backward.reduce_scatter.input"), name) == close_to(unreduced)
    assert sums(of("backward.reduce_scatter.output"), name) == close_to(unreduced)
    unreduced["transformer.wte.weight"] += unreduced.pop("lm_head.weight")
    assert sums(table(folder, "grad_reduced"), name) == close_to(unreduced)
    terms = sums(of("backward.all_reduce.input"), name)
    first_tensor_ranks = [r for r in of("backward.all_reduce.output") if int(r["rank"]) % 2 == 0]
    assert sums(first_tensor_ranks, name) == close_to(terms)

    gathered = sums((r for r in of("update.all_gather.output") if r["replica"] == "1"), name)
    assert sums(of("update.all_gather.input"), name) == close_to(gathered)
    embedding = "transformer.wte.weight"
    assert gathered[embedding] == close_to(sums(table(folder, "param_updated"), name)[embedding])

    inside = [row for row in exchanged if row["name"] == "blocks.1.mlp" and row["replica"] == "0"]
    by_operation = sums(inside, lambda row: row["operation"])
    assert len(by_operation) == 8
    for way in ("forward", "backward"):
        parts = by_operation[f"{way}.0.all_gather.input"]
        assert by_operation[f"{way}.0.all_gather.output"] == close_to(2 * parts)
        terms = by_operation[f"{way}.1.reduce_scatter.input"]
        assert by_operation[f"{way}.1.reduce_scatter.output"] == close_to(terms)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, ("--precision", "fp8", "--schedule", "zb-h2", *EVALUATING)),
        (4, (*GRID, "--precision", "bf16", "--recompute", "--deterministic")),
    ],
)
@pytest.mark.slow
def test_watching_changes_no_bit_of_the_training(run, tmp_path, device, ranks, layout):
    training = (
        "--model",
        "tiny",
        "--data-path",
        ROOT / "README.md",
        "--seq-length",
        16,
        "--micro-batches",
        4,
    )
    exact = ("--deterministic",) if device == "cuda" else ()  # two plain runs differ there
    words = (*training, *layout, *exact, "--train-iters", 3)
    monitor = watch(tmp_path, **EVERYTHING, recording_l2_features=True, step_interval=2)
    plain = run("train", *words, "--save", "plain", ranks=ranks, device=device).ok()
    watched = run("train", *words, "--save", "watched", *monitor, ranks=ranks, device=device).ok()
    assert watched.curve() == plain.curve()
    states = [tensors_in(checkpoint(tmp_path / name, 3)) for name in ("plain", "watched")]
    assert states[0] == states[1]
    assert not (plain.folder / "monitor").exists()

    # Calibration and evaluation are no steps, and what FP8 never writes is not read.
    rows = table(watched.folder, "actv")
    head = [
        (r["step"], r["micro_step"])
        for r in rows
        if (r["name"], r["replica"]) == ("head.input", "0")
    ]
    assert head == [(step, micro) for step in "13" for micro in "0123"]
    assert ("blocks.0.mlp.down.input" in {row["name"] for row in rows}) == ("fp8" not in layout)
    assert {row["dtype"] for row in rows} == {"bfloat16"}
    assert "bad tensor" not in watched.out
