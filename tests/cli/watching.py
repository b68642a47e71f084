"""What the tests of --monitor share."""

import csv
import json

EVERYTHING = {
    "all_xy": True,
    "monitor_mbs_grad": True,
    "param_distribution": True,
    "mv_distribution": True,
    "ur_distribution": True,
    "mg_direction": True,
    "cc_distribution": {"enable": True, "cc_pre_hook": True},
    "ops": ["min", "max", "norm", "mean", "zeros", "nans"],
}
GRID = ("--data-parallel-size", 2, "--tensor-parallel-size", 2)


def watch(folder, **keys):
    """Saves a monitor file as editors do, and gives its flag."""
    (folder / "draft.json").write_text(json.dumps(keys))
    return "--monitor", (folder / "draft.json").replace(folder / "watch.json")


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def table(records, kind):
    """The rows of all files of one kind, by step."""
    files = (records / "monitor").glob(f"{kind}_[0-9]*.csv")
    return sorted((row for file in files for row in read_csv(file)), key=lambda r: int(r["step"]))


def steps_of(records, kind):
    return [int(row["step"]) for row in table(records, kind)]


def events(records):
    """Through TensorBoard's own reader."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    keep_all = {"scalars": 0, "histograms": 0}
    return EventAccumulator(str(records / "monitor"), size_guidance=keep_all).Reload()
