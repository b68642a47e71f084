"""Kills, damage, and disks that are full or slow."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from harness import REFERENCES, ROOT, on_rank, write_megatron
from keeping import (
    IN_PLACE,
    TRAINING,
    checkpoint,
    export,
    faulty,
    files_in,
    history,
    steps_in,
    tensors_in,
)

pytestmark = pytest.mark.usefixtures("no_grace_period")


@pytest.mark.slow
def test_a_kill_at_any_write_loses_no_finished_checkpoint(run, tmp_path):
    config = json.loads((REFERENCES / "tied" / "config.json").read_text())
    (tmp_path / "one.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    flags = [
        *TRAINING,
        *IN_PLACE,
        "--model",
        "one.json",
        "--keep-checkpoints",
        1,
        "--train-iters",
        2,
    ]
    saved, log = tmp_path / "saved", tmp_path / "log"
    run("train", *flags, "--exit-interval", 1).ok()
    shutil.copytree(saved, tmp_path / "start")
    run("train", *flags, wrapper=faulty(path=".partial", log=log)).ok()
    expected = tensors_in(checkpoint(saved, 2)), history(tmp_path / "records")

    outcomes = set()
    for call in range(1, len(log.read_text().splitlines()) + 1):
        shutil.rmtree(saved)
        shutil.copytree(tmp_path / "start", saved)
        assert run("train", *flags, wrapper=faulty("kill", path=".partial", at=call)).code != 0
        newest, partial = steps_in(saved)[-1], list(saved.glob("*.partial"))
        resumed = run("train", *flags).ok()
        assert f"Resumed after step {newest}" in resumed.out
        assert resumed.out.count("it is incomplete") == len(partial)
        assert (tensors_in(checkpoint(saved, 2)), history(tmp_path / "records")) == expected
        assert not list(saved.glob("*.partial"))
        outcomes.add(newest)
    assert outcomes == {1, 2}


def test_everything_is_flushed_before_a_checkpoint_counts(run, tmp_path):
    run(
        "train", *TRAINING, "--save", tmp_path / "saved", wrapper=faulty(path="saved", log="log")
    ).ok()
    calls = (tmp_path / "log").read_text().splitlines()
    finished = checkpoint(tmp_path / "saved", 10)
    renamed = calls.index(f"rename {finished}.partial")
    for path in [finished, *finished.rglob("*")]:
        partial = str(path).replace(finished.name, f"{finished.name}.partial")
        assert [call for call in calls[:renamed] if call.endswith(partial)][
            -1
        ] == f"flush {partial}"
    assert calls[renamed + 1] == f"flush {finished.parent}"


def flip(place):
    def damage(path):
        data = bytearray(path.read_bytes())
        data[place(data)] ^= 1
        path.write_bytes(data)

    return damage


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize(
    ("name", "damage", "ranks"),
    [
        ("state-00000.safetensors", flip(lambda data: -1), 3),
        ("state-00000.safetensors", flip(lambda data: data.index(b'"pt"') + 1), None),
        ("state-00000.safetensors", truncate, 2),
        ("state-00000.safetensors", lambda path: path.unlink(), None),
        ("manifest.json", flip(lambda data: data.index(b'"samples": ') + 11), None),
        ("manifest.json", flip(lambda data: data.index(b'"version": ') + 11), None),
        ("manifest.json", lambda path: path.write_text(""), None),
        ("model/config.json", truncate, None),
    ],
)
def test_damage_sends_all_ranks_to_the_last_good_step(run, tmp_path, name, damage, ranks):
    flags = [*TRAINING, *IN_PLACE, "--save-interval", 5]
    run("train", *flags).ok()
    newest = checkpoint(tmp_path / "saved", 10)
    expected = tensors_in(newest), history(tmp_path / "records")
    damage(newest / name)
    damaged = files_in(newest)
    out = run("train", *flags, ranks=ranks).ok().out
    (said,) = [line for line in out.splitlines() if "Skipped saved/step-00000010" in line]
    assert name in said
    assert "Resumed after step 5" in out
    assert (tensors_in(newest), history(tmp_path / "records")) == expected
    assert files_in(newest.with_suffix(".damaged")) == damaged


def test_with_every_checkpoint_damaged_nothing_starts_afresh(run, tmp_path):
    run("train", *TRAINING, "--save", "saved", "--save-interval", 5).ok()
    first_tensor = flip(lambda data: 8 + int.from_bytes(data[:8], "little"))
    first_tensor(checkpoint(tmp_path / "saved", 10) / "state-00000.safetensors")
    exported = export(tmp_path, "--load", "saved", "--export", "hf").ok()
    assert "tensor embedding" in exported.out
    assert "Exported saved/step-00000005" in exported.out
    first_tensor(checkpoint(tmp_path / "saved", 5) / "state-00000.safetensors")
    result = run("train", *TRAINING, *IN_PLACE[:4])
    result.refused("no good checkpoint", "step-00000010, which is damaged", "step-00000005, which")
    assert steps_in(tmp_path / "saved") == [5, 10]


@pytest.mark.parametrize(("rank", "path"), [(1, "06.partial/state"), (0, "06.partial/manifest")])
def test_a_full_disk_ends_the_run_and_spares_the_last_checkpoint(run, tmp_path, rank, path):
    flags = [*TRAINING, *IN_PLACE, "--save-interval", 3, "--keep-checkpoints", 1]
    failed = run("train", *flags, ranks=2, wrapper=faulty("full", rank=rank, path=path, at=2))
    failed.refused(
        "saving step 6 failed", f"rank {rank}", "No space left on device", "--load saved"
    )
    resumed = run("train", *flags).ok()
    assert "Skipped saved/step-00000006.partial" in resumed.out
    assert "Resumed after step 3" in resumed.out
    assert history(tmp_path / "records") == history(run("train", *TRAINING).ok().folder)


def test_a_limit_on_file_size_is_an_error_like_a_full_disk(run):
    result = run("train", *TRAINING, *IN_PLACE, wrapper=on_rank(0, "ulimit -f 64"))
    result.refused("saving step 10 failed", "File too large")


def test_bad_data_far_into_a_file_ends_the_run_after_saving_it(run, tmp_path):
    tokens = write_megatron(tmp_path / "tokens", np.repeat([0, 9999], [2**22, 2**17]))
    data = ["--mock-data=false", "--data-path", tokens, "--train-iters", 1000]
    run("train", *TRAINING, *IN_PLACE, *data, ranks=2).refused("token id 9999")
    assert steps_in(tmp_path / "saved") == [len(history(tmp_path / "records"))]


@pytest.mark.parametrize("path", ["partial/state", "manifest.json"], ids=["save", "load"])
@pytest.mark.slow
def test_a_slow_disk_does_not_trip_the_watchdog(run, tmp_path, path):
    run("train", *TRAINING, *IN_PLACE, "--exit-interval", 2).ok()
    flags = [*TRAINING, *IN_PLACE, "--timeout-s", 2, "--save-interval", 3]
    slow = faulty("slow", rank=1, path=path, at=2, log="log")
    run("train", *flags, ranks=2, wrapper=slow).ok()
    assert len((tmp_path / "log").read_text().splitlines()) >= 2
    assert steps_in(tmp_path / "saved") == [9, 10]


def test_random_kills_end_at_the_unbroken_weights():
    script = ROOT / "tests" / "cli" / "random_kills.py"
    subprocess.run([sys.executable, "-B", script, "--kills", "3"], check=True, timeout=300)
