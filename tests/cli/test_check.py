"""`eagerpipe check`."""

import pytest
from harness import SCHEDULES
from keeping import faulty

pytestmark = pytest.mark.usefixtures("no_grace_period")


@pytest.mark.slow
def test_a_sound_cluster_passes(run, device):
    result = run("check", ranks=3, device=device).ok()
    report = result.record("check.json")
    assert len({(link["from"], link["to"]) for link in report["links"]}) == 6
    for link in report["links"]:
        assert link["wrong_words"] == 0
        assert min(link["gigabytes_per_s"], link["latency_us"]) > 0
    assert set(report["schedules"]) == set(SCHEDULES) - {"auto"}
    assert set(report["schedules"].values()) == {"equal, bit for bit"}
    assert report["as_in_training"] == dict.fromkeys(
        [
            "1 data x 3 pipeline x 1 tensor",
            "3 data x 1 pipeline x 1 tensor",
            "1 data x 3 pipeline x 1 tensor, packed",
        ],
        "within 2%",
    )
    assert ("attention by cuDNN" in result.out) == (device == "cuda")
    assert "All checks passed" in result.out


@pytest.mark.slow_if_emulated
def test_an_even_number_of_ranks_also_tries_the_collectives(run, device):
    report = run("check", ranks=2, device=device).ok().record("check.json")
    assert report["as_in_training"]["1 data x 1 pipeline x 2 tensor"] == "within 2%"
    grids = report["grids"]
    assert grids == dict.fromkeys(
        ["2 data x 1 pipeline x 1 tensor", "1 data x 1 pipeline x 2 tensor"], "within 2%"
    )


@pytest.mark.parametrize(
    ("size", "at", "culprit"),
    [(4 << 20, 20, "the link from rank 1 to rank 0"), (64 * 128 * 4, 5, "schedule fthenb")],
)
@pytest.mark.slow
def test_one_flipped_bit_fails_it(run, size, at, culprit):
    """The bit is flipped after the messages with which a link proves itself."""
    result = run("check", ranks=2, wrapper=faulty(rank=1, bytes=size, at=at))
    result.refused(f"the check failed for {culprit}\n")
    assert result.out.count("WRONG") == 1
