"""--monitor: alerts, edits while it runs, resumed runs and refusals."""

import json
import math
import shutil
import struct
import subprocess
import time

import pytest
from harness import (
    REFERENCES,
    SMALL,
    command_line,
    read_safetensors,
    reference_run,
    write_safetensors,
)
from keeping import IN_PLACE, TRAINING, checkpoint, steps_in
from watching import events, steps_of, table, watch

pytestmark = pytest.mark.usefixtures("no_grace_period")

BAD_WEIGHT = "model.layers.1.mlp.up_proj.weight"


def with_planted(folder, name, index, value=math.nan):
    """The flags of the reference run, with one element of its weights changed."""
    _, flags = reference_run("untied", folder)
    model = shutil.copytree(REFERENCES / "untied", folder / "model")
    tensors = read_safetensors(model / "model.safetensors")
    dtype, shape, data = tensors[name]
    changed = bytearray(data)
    struct.pack_into("<f", changed, 4 * index, value)
    write_safetensors(model / "model.safetensors", tensors | {name: (dtype, shape, changed)})
    return *flags, "--model", model, "--layer-split", "1,1,1"


def first_bad(result, rule="not_finite"):
    record = result.record("monitor/first_anomaly.json")[rule]
    assert record["message"] in result.out
    return tuple(record[key] for key in ("step", "micro_step", "stage", "layer", "kind", "name"))


@pytest.mark.parametrize(
    ("keys", "micro_step", "kind", "name"),
    [
        ({"xy_distribution": True, "cc_distribution": True}, 0, "actv", "blocks.1.mlp.output"),
        ({"all_xy": True, "wg_distribution": True}, 0, "actv", "blocks.1.mlp.gate_up.output"),
        ({"all_xy": True, "param_distribution": True}, None, "param_origin", BAD_WEIGHT),
        ({}, None, "param_origin", BAD_WEIGHT),
    ],
)
def test_a_planted_nan_is_traced_to_its_layer(run, tmp_path, device, keys, micro_step, kind, name):
    flags = with_planted(tmp_path, BAD_WEIGHT, 5)
    result = run("train", *flags, *watch(tmp_path, **keys), ranks=3, device=device)
    assert "not finite in 3 steps in a row" in result.err
    step = 1 if keys else 2  # a step that follows a skipped one is always traced
    assert first_bad(result) == (step, micro_step, 1, "blocks.1.mlp", kind, name)
    assert set(steps_of(result.folder, "actv")) == ({1, 2, 3} if keys else set())
    assert table(result.folder, "param_updated") == []


def test_a_bad_token_is_traced_to_its_micro_batch_and_replica(run, tmp_path):
    first_step = json.loads((REFERENCES / "untied" / "expected.json").read_text())["inputs"][0]
    token = min(set(first_step[7]).difference(*first_step[:6]))
    flags = with_planted(tmp_path, "model.embed_tokens.weight", 32 * token, math.inf)
    words = (*flags, "--data-parallel-size", 2, "--micro-batches", 2, "--train-iters", 1)
    result = run("train", *words, *watch(tmp_path, xy_distribution=True), ranks=6)
    assert first_bad(result) == (1, 1, 0, "embedding", "actv", "embedding.output")
    assert (
        "rank 1, layer embedding: the activation embedding.output holds an infinity" in result.out
    )


def test_thresholds_and_turbulence_follow_from_the_table(run, tmp_path):
    rules = [
        {"rule_name": "AnomalyTurbulence", "args": {"threshold": 0.2}},
        {"rule_name": "AnomalyNan", "args": {"threshold": 9}},
    ]
    keys = {"targets": ["head.out"], "param_distribution": True, "alert": {"rules": rules}}
    rate = ("--lr", 0.02, "--lr-decay-style", "constant", "--train-iters", 9)
    result = run("train", *SMALL, *rate, *watch(tmp_path, **keys), ranks=2).ok()
    norms = [float(row["norm"]) for row in table(result.folder, "param_updated")]
    over = next(step for step, norm in enumerate(norms, 1) if norm > 9)
    assert norms[1] > 1.2 * norms[0]
    for rule, step in (("turbulence", 2), ("over_threshold", over)):
        assert first_bad(result, rule)[0] == step


def wait_for(condition, job):
    deadline = time.monotonic() + 120
    while not condition():
        assert job.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_an_edit_retargets_all_ranks_and_a_bad_one_changes_nothing(tmp_path):
    records, console = tmp_path / "records", tmp_path / "console"
    monitor = watch(tmp_path, param_distribution=True, targets="head.norm")
    words = ["train", "--device", "cpu", *TRAINING, *IN_PLACE, *monitor, "--train-iters", 10**6]
    with (
        console.open("w") as out,
        subprocess.Popen(command_line(words, 3), cwd=tmp_path, stdout=out, stderr=out) as job,
    ):

        def edit(reply, **keys):
            watch(tmp_path, **keys)
            wait_for(lambda: reply in console.read_text(), job)

        try:
            wait_for((records / "metrics.jsonl").exists, job)
            edit(
                "unknown key 'xy_distributoin'; the nearest is 'xy_distribution'", xy_distributoin=1
            )
            edit("dynamic_on is false", wg_distribution=True, dynamic_on=False)
            new = {"xy_distribution": True, "param_distribution": True, "collect_times": 2}
            edit("now watching", **new, ops=["max"], step_interval=2)
            saved = (tmp_path / "watch.json").read_text()
            last = int(console.read_text().split("now watching")[1].split(" to ")[1].split()[0])
            lines = records / "metrics.jsonl"
            wait_for(lambda: lines.read_text().count("\n") > last + 2, job)
        finally:
            job.terminate()

    weights, activations = table(records, "param_origin"), table(records, "actv")
    assert [int(row["step"]) for row in weights if "norm" in row] == list(range(1, last - 2))
    assert {int(row["step"]) for row in weights if "max" in row} == {last - 2, last}
    watched = {(int(row["step"]), int(row["rank"])) for row in activations}
    assert watched >= {(step, rank) for step in (last - 2, last) for rank in (0, 2)}
    assert {step for step, _ in watched} == {last - 2, last}
    assert console.read_text().count("keeping the old settings") == 2
    assert (tmp_path / "watch.json").read_text() == saved


def test_a_resumed_run_has_each_row_once(run, tmp_path):
    keys = {"xy_distribution": True, "mv_distribution": True, "step_count_per_record": 4}
    monitor = watch(tmp_path, **keys, start_step=2, module_ranks=[1], ndigits=12)
    training = (*TRAINING, "--layer-split", "1,1", *monitor)
    unbroken = run("train", *training, ranks=2).ok().folder
    run("train", *training, *IN_PLACE, "--save-interval", 6, "--exit-interval", 9, ranks=2).ok()
    shutil.rmtree(checkpoint(tmp_path / "saved", 9))
    run("train", *training, *IN_PLACE, ranks=2).ok()

    def tables(folder):
        return {path.name: path.read_text() for path in folder.glob("monitor/*.csv")}

    records = tmp_path / "records"
    assert tables(records) == tables(unbroken)
    assert {"actv_1-4.csv", "actv_5-8.csv", "actv_9-12.csv"} < tables(records).keys()
    assert {row["rank"] for row in table(records, "exp_avg")} == {"1"}
    assert (records / "monitor" / "undone" / "actv_9-12.csv").exists()
    points = events(records).Scalars("exp_avg/model.norm.weight/norm")
    assert [point.step for point in points] == list(range(2, 11))


def test_a_table_that_cannot_be_written_ends_the_run_after_a_save(run, tmp_path):
    monitor = watch(tmp_path, wg_distribution=True, step_count_per_record=2, print_struct=True)
    run(
        "train", *TRAINING, *IN_PLACE, *monitor, "--exit-interval", 2, "--log-dir", "logs", "--v", 2
    ).ok()
    names = (tmp_path / "records" / "monitor" / "module_struct.json").read_text()
    assert "model.layers.1.self_attn.o_proj" in names
    assert "step 2 is watched" in "".join(p.read_text() for p in (tmp_path / "logs").iterdir())

    shutil.rmtree(tmp_path / "records" / "monitor")
    (tmp_path / "records" / "monitor").symlink_to("a disk that has gone")
    monitor = watch(tmp_path, wg_distribution=True)
    result = run("train", *TRAINING, *IN_PLACE, *monitor, ranks=2)
    assert result.code != 0
    assert result.err.count("--monitor cannot write") == 1
    assert steps_in(tmp_path / "saved") == [2, 4]


def test_a_bad_file_is_refused_once_before_step_one(run, tmp_path):
    monitor = watch(tmp_path, xy_distribution=True, targets=["model.layer.1.mlp"])
    run("train", *SMALL, *monitor, ranks=2).refused("watch.json", "nearest are model.layers.1.mlp")
    run("train", *SMALL, "--monitor", "absent.json", ranks=2).refused("cannot read absent.json")
