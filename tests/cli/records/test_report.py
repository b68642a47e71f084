"""report.html, in a browser."""

import json
import shutil
import subprocess

import pytest
import readers
from harness import SMALL, Runner, command_line

HOSTILE = '<img src=x onerror="alert(1)"> &amp; {{data}} `a` #?%41 é <!--'


@pytest.fixture(scope="module")
def browser():
    with readers.chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    flags = [*SMALL, "--schedule", "1f1b", "--train-iters", 4, "--link-delay-ms", 5]
    return Runner(tmp_path_factory.mktemp("trained"))("train", *flags, ranks=4).ok()


def report(*words, cwd):
    line = command_line(["report", *words])
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True, check=False)


def cells(page, section):
    rows = page.locator(f"#{section} tr").all()[1:]
    return [row.locator("td").all_inner_texts() for row in rows]


def point_at(page, time, lane, lanes):
    """Moves the mouse onto the measured timeline. Returns the tip, and the colour under it."""
    canvas = page.locator("#timeline canvas").first
    canvas.scroll_into_view_if_needed()
    start, _, _, end, _ = page.inner_text("#range").split()
    box, labels, axis = canvas.bounding_box(), 70, 20
    x = labels + (time - float(start)) / (float(end) - float(start)) * (box["width"] - labels)
    y = (lane + 0.12) * (box["height"] - axis) / lanes
    page.mouse.move(box["x"] + x, box["y"] + y)
    pixel = "(canvas, at) => [...canvas.getContext('2d').getImageData(...at, 1, 1).data]"
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.inner_text("#tip"), bytes(canvas.evaluate(pixel, [x, y])[:3]).hex()


def test_the_page_opens_with_the_diagnosis_and_shows_the_summary(browser, trained):
    summary = trained.record("summary.json")
    with readers.opened(browser, trained.folder / "report.html") as page:
        assert page.locator("section").first.get_attribute("id") == "diagnosis"
        assert page.inner_text(".headline") == summary["diagnosis"]["findings"][0]["headline"]
        flags = [change["flags"] for change in summary["diagnosis"]["changes"]]
        assert page.locator("#changes code").all_inner_texts() == flags
        for row, rank in zip(cells(page, "breakdown"), summary["ranks"], strict=True):
            keys = ("step_ms", "compute_ms", "exposed_comm_ms", "idle_ms", "hidden_comm_ms")
            shown = [float(cell.split()[0]) for cell in row[-5:]]
            assert shown == pytest.approx([rank[key] for key in keys], abs=0.06, rel=1e-3)
        assert [row[1] for row in cells(page, "memory")] == [r["layers"] for r in summary["ranks"]]
        page.locator("#curves svg").first.hover(position={"x": 5, "y": 50})
        assert f"step 1: {trained.column('loss')[0]:.5g}" in page.inner_text("#tip")


def test_the_timeline_zooms_and_names_what_is_under_the_mouse(browser, trained):
    """The trace says where the job is."""
    step = trained.record("summary.json")["diagnosis"]["step"]
    events = trained.record("trace.json")["traceEvents"]
    events = [event for event in events if event.get("args", {}).get("step") == step]
    origin = min(event["ts"] for event in events if event["cat"] == "step")
    (job,) = [event for event in events if event["name"] == "2B1"]
    middle = (job["ts"] + job["dur"] / 2 - origin) / 1e3
    with readers.opened(browser, trained.folder / "report.html") as page:
        whole = page.inner_text("#range")
        page.get_by_label("Critical path").uncheck()
        point_at(page, middle, 2, 4)
        page.mouse.wheel(0, -150)
        page.wait_for_function("text => range.textContent !== text", arg=whole)
        tip, colour = point_at(page, middle, 2, 4)
        assert tip.startswith("2B1: backward of micro-batch 1 on stage 2\nrank 2: ")
        assert float(tip.split("rank 2: ")[1].split()[0]) == pytest.approx(
            job["dur"] / 1e3, abs=0.01, rel=1e-3
        )
        assert colour == "7a5aa8"
        page.get_by_text("Whole step").click()
        page.get_by_text("Zoom in").click()
        start, _, _, end, _ = page.inner_text("#range").split()
        assert float(end) - float(start) == pytest.approx(float(whole.split()[3]) / 2, rel=0.01)
        point_at(page, float(start) + 1, 0, 4)
        page.mouse.down()
        point_at(page, float(end) - 1, 0, 4)
        page.mouse.up()
        assert page.inner_text("#range").startswith("0.00 ms")
        page.get_by_text("Whole step").click()
        assert page.inner_text("#range") == whole


def test_bench_puts_its_schedules_side_by_side(run, browser):
    flags = [*SMALL, "--schedule", "1f1b,zb-v", "--train-iters", 1, "--data-parallel-size", 2]
    result = run("bench", *flags, ranks=4).ok()
    results = sorted(result.record("bench.json")["results"], key=lambda row: row["step_ms"])
    labels = [f"{row['schedule']}, overlap {'on' if row['overlap'] else 'off'}" for row in results]
    with readers.opened(browser, result.folder / "report.html") as page:
        assert [row[0] for row in cells(page, "comparison")] == labels
        page.select_option("#case select", label=labels[-1])
        assert page.inner_text(".advice") == results[-1]["diagnosis"]["advice"].replace("`", "")
        canvas = page.locator("#timeline canvas").first
        page.wait_for_function(
            "canvas => canvas.height === 4 * 34 + 20", arg=canvas.element_handle()
        )
        page.get_by_label("Ranks").select_option(label="data 1, tensor 0")
        page.wait_for_function(
            "canvas => canvas.height === 2 * 34 + 20", arg=canvas.element_handle()
        )
    trace = readers.TraceProcessor(browser).load(result.folder / "trace.json")
    traced = trace.query("select distinct name from slice where category = 'step'")
    assert sorted(name.split(": ")[1] for (name,) in traced) == sorted(labels)


def test_names_stay_text_when_runs_are_compared(run, browser, trained, tmp_path):
    model = tmp_path / "<" / "script><script>alert(2)<" / "script>.json"
    model.parent.mkdir(parents=True)
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16}
    model.write_text(json.dumps({"model_type": "llama", "num_attention_heads": 2, **sizes}))
    run("train", *SMALL, "--model", model, "--train-iters", 1, "--output-dir", HOSTILE).ok()
    assert report(HOSTILE, trained.folder, "--output-dir", "both", cwd=tmp_path).returncode == 0
    with readers.opened(browser, tmp_path / "both" / "report.html") as page:
        assert page.locator("img").count() == 0
        assert page.locator("script").count() == 2
        titles = [row[0] for row in cells(page, "comparison")]
        assert sorted(titles) == [f"{HOSTILE}: eager1f1b, overlap on", "run1: 1f1b, overlap on"]
        assert ["--model", str(model), "tiny"] in cells(page, "settings")
        assert page.locator("a").first.evaluate("a => decodeURIComponent(a.pathname)") == str(
            tmp_path / HOSTILE / "trace.json"
        )


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(browser, trained, tmp_path):
    folder = shutil.copytree(trained.folder, tmp_path / "long")
    lines = [
        {"step": n, "loss": 99 if n == 54321 else 3, "grad_norm": None} for n in range(1, 100001)
    ]
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)) + '\n{"step": 1000')
    assert report(folder, cwd=tmp_path).stdout == f"Wrote {folder}/report.html\n"
    assert (folder / "report.html").stat().st_size < 150_000
    with readers.opened(browser, folder / "report.html") as page:
        assert "up to step 100,000" in page.inner_text("main")
        assert page.locator("#curves svg").count() == 1
        assert (
            "80" in page.locator("#curves text").all_text_contents()
        )  # an axis that reaches the spike

    (folder / "profile.json").unlink()
    (folder / "metrics.jsonl").write_text('{"step": 1, "loss": 0}\n')
    assert report(folder, cwd=tmp_path).returncode == 0
    with readers.opened(browser, folder / "report.html") as page:
        assert "no timings yet" in page.inner_text("main")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs the --output-dir of a run"),
        (["nowhere"], "nowhere has neither metrics.jsonl nor profile.json"),
        (["cut"], "cut/profile.json is not a profile"),
        (["deep"], "deep/profile.json is not a profile"),
        (["good", "--output-dir", "/proc/none"], "cannot write /proc/none"),
    ],
)
def test_report_refuses_what_it_cannot_show(trained, tmp_path, words, message):
    whole = (trained.folder / "profile.json").read_text()
    for name, text in [("good", whole), ("cut", whole[:999]), ("deep", "[" * 10**5 + "]" * 10**5)]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "profile.json").write_text(text)
    done = report(*words, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("eagerpipe: ")) == (1, 1)
    assert message in done.stderr
    assert not list(tmp_path.glob("**/report.html"))


def test_a_folder_of_eval_among_others_is_left_out(trained, run, tmp_path):
    evaluated = run("eval", *SMALL).ok().folder
    assert report(trained.folder, evaluated, cwd=tmp_path).returncode == 0
    assert (tmp_path / "report.html").exists()
    assert "has neither" in report(evaluated, cwd=tmp_path).stderr
