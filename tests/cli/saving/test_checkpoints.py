"""Saving and resuming, when nothing breaks."""

import json
import shutil

import pytest
from harness import REFERENCES, on_rank, reference_run
from keeping import IN_PLACE, TRAINING, checkpoint, corpus, files_in, history, steps_in, tensors_in


def test_another_layout_resumes_bit_for_bit_inside_the_warm_up(run, tmp_path, device):
    flags = [*TRAINING, *corpus(tmp_path), "--precision", "bf16"]
    unbroken = run("train", *flags, "--save", "unbroken", device=device).ok()
    first = ["--exit-interval", 5, "--schedule", "1f1b"]
    run("train", *flags, *IN_PLACE, *first, ranks=4, device=device).ok()
    assert steps_in(tmp_path / "saved") == [5]
    second = run("train", *flags, *IN_PLACE, "--schedule", "fthenb", ranks=3, device=device).ok()
    assert "Resumed after step 5" in second.out
    assert "--schedule was 1f1b and is fthenb" in second.out
    assert history(tmp_path / "records") == history(unbroken.folder)
    ours, theirs = (tensors_in(checkpoint(tmp_path / name, 10)) for name in ("saved", "unbroken"))
    assert ours == theirs


def test_a_resumed_run_follows_transformers_without_its_source(run, tmp_path):
    expected, flags = reference_run("untied", tmp_path)
    shutil.copytree(REFERENCES / "untied", tmp_path / "source")
    run("train", *flags[2:], *IN_PLACE, "--model", "source", "--exit-interval", 1).ok()
    shutil.rmtree(tmp_path / "source")
    run("train", *flags[2:], *IN_PLACE).ok()
    losses = [line["loss"] for line in history(tmp_path / "records")]
    assert losses == pytest.approx(expected["loss"], abs=1e-5)


def test_a_job_script_may_run_any_number_of_times(run, tmp_path):
    flags = [*TRAINING, *IN_PLACE, "--save-interval", 3, "--exit-interval", 4, "--export", "hf"]
    outputs = [run("train", *flags).ok().out for _ in range(4)]
    assert "has no checkpoint yet" in outputs[0]
    assert ["Exported" in out for out in outputs] == [False, False, True, False]
    assert "Nothing to train" in outputs[3]
    assert steps_in(tmp_path / "saved") == [9, 10]
    assert history(tmp_path / "records") == history(run("train", *TRAINING).ok().folder)
    assert json.loads((tmp_path / "records" / "summary.json").read_text())["last_step"] == 10


def test_steps_past_the_checkpoint_are_set_aside_and_the_default_folder_is_kept(run, tmp_path):
    flags = [*TRAINING, *IN_PLACE, "--save-interval", 4, "--keep-checkpoints", 3]
    run("train", *flags).ok()
    assert steps_in(tmp_path / "saved") == [4, 8, 10]
    whole = history(tmp_path / "records")
    shutil.rmtree(checkpoint(tmp_path / "saved", 10))
    with (tmp_path / "records" / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 11, "lo')
    run.words = lambda command, flags, device: (None, [command, "--device", device, *flags])
    run("train", *TRAINING, *IN_PLACE[:4]).ok()
    assert history(tmp_path / "records") == whole
    assert len((tmp_path / "records" / "undone.jsonl").read_text().splitlines()) == 3


def test_a_branch_from_one_checkpoint_leaves_its_parent_whole(run, tmp_path):
    run("train", *TRAINING, *IN_PLACE, "--save-interval", 5).ok()
    parent, records = files_in(tmp_path / "saved"), history(tmp_path / "records")
    branch = ["--load", checkpoint(tmp_path / "saved", 5), "--save", "branch", "--lr", 0.02]
    assert "--lr was 0.01 and is 0.02" in run("train", *TRAINING, *IN_PLACE, *branch).ok().out
    assert files_in(tmp_path / "saved") == parent
    assert history(tmp_path / "records" / "earlier") == records
    now = history(tmp_path / "records")
    assert now[:5] == records[:5]
    assert [line["lr"] for line in now[5:]] == [2 * line["lr"] for line in records[5:]]


def test_the_position_is_counted_in_samples(run, tmp_path):
    flags = [*TRAINING, *corpus(tmp_path), "--lr", 0]
    single = run("train", *flags, "--micro-batches", 1).ok().column("loss")
    run("train", *flags, "--save", "saved", "--train-iters", 2).ok()
    resumed = run("train", *flags, "--load", "saved", "--micro-batches", 1, "--train-iters", 4).ok()
    assert resumed.column("loss") == single[8:10]
    assert resumed.column("consumed_tokens") == [9 * 8, 10 * 8]


def test_epochs_end_with_the_data_after_a_change_of_batch_size(run, tmp_path):
    flags = [*TRAINING[:5], *corpus(tmp_path), *IN_PLACE, "--epochs", 1]
    run("train", *flags, "--micro-batches", 4, "--exit-interval", 3).ok()
    run("train", *flags, "--micro-batches", 6).ok()
    samples = [line["consumed_tokens"] // 8 for line in history(tmp_path / "records")]
    assert samples == [4, 8, 12, 18, 24]


def test_finetune_takes_the_weights_alone(run, tmp_path):
    source = ["--model", REFERENCES / "tied"]
    run("train", *TRAINING, *source, "--save", "base", "--export", "hf").ok()
    flags = [*TRAINING, *corpus(tmp_path)]
    from_export = run("train", *flags, "--model", "hf").ok()
    tuned = run("train", *flags, *source, "--load", "base", "--finetune").ok()
    assert history(tuned.folder) == history(from_export.folder)
    for _ in range(2):
        run("train", *flags, "--model", "hf", *IN_PLACE, "--finetune", "--exit-interval", 5).ok()
    assert history(tmp_path / "records") == history(from_export.folder)


@pytest.mark.parametrize(("first", "second"), [("fp8", "fp8"), ("fp8", "bf16"), ("bf16", "fp8")])
@pytest.mark.slow
def test_fp8_scales_are_kept_and_are_optional(run, first, second):
    flags = [
        *TRAINING,
        "--model",
        "tiny",
        "--seq-length",
        16,
        "--micro-batches",
        2,
        "--train-iters",
        4,
    ]
    flags += ["--lr", 1e-3]
    unbroken = run("train", *flags, "--precision", first).ok().column("loss")
    run("train", *flags, "--precision", first, "--save", "saved", "--exit-interval", 2).ok()
    resumed = run("train", *flags, "--precision", second, "--load", "saved", ranks=2).ok()
    assert resumed.column("loss") == pytest.approx(
        unbroken[2:], abs=0 if first == second else 0.02, rel=0
    )


def test_what_does_not_belong_together_is_refused_and_nothing_changes(run, tmp_path):
    flags = [*TRAINING, *corpus(tmp_path)]
    run("train", *flags, "--save", "saved").ok()
    before = files_in(tmp_path / "saved")
    config = json.loads((REFERENCES / "tied" / "config.json").read_text())
    (tmp_path / "other.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    (tmp_path / "empty").mkdir()
    again = ["--save", "saved", "--load", "./saved/"]
    for change, message in [
        ([*again, "--model", "other.json"], "another model: epsilon was 0.001 and is 0.5"),
        (["--load", "saved", "--finetune", "--model", "tiny"], "blocks was 2 and is 4"),
        ([*again, *corpus(tmp_path, "other", seed=1)], "trained on other data"),
        ([*again, "--seed", 1], "seed was 1234 and is 1"),
        ([*again, "--seq-length", 4], "was 8 and is 4"),
        ([*again, "--finetune"], "give it another --save"),
        (["--save", "saved"], "continue from them with --load saved"),
        (["--save", checkpoint(tmp_path / "saved", 10) / "manifest.json"], "Not a directory"),
        (["--load", "missing"], "--load missing holds no good checkpoint"),
        (["--load", "empty", "--save", "new"], "--load empty holds no good checkpoint"),
        (["--save-interval", 1], "needs --save"),
        (["--exit-duration-in-mins", 1], "needs --save"),
        (["--finetune"], "needs weights"),
        (["--finetune", "--load", "empty", "--save", "empty"], "needs weights"),
    ]:
        run("train", *flags, *change).refused(message)
    assert files_in(tmp_path / "saved") == before
    changed = run("train", *flags, "--load", "saved", "--finetune", "--model", "other.json").ok()
    assert "epsilon was 0.001 and is 0.5" in changed.out


def test_a_folder_that_the_ranks_do_not_share_is_refused(run, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    result = run("train", *TRAINING, "--save", "saved", ranks=2, wrapper=on_rank(1, "cd elsewhere"))
    result.refused("rank 1 wrote a file to saved that cannot be seen", "all ranks share")
