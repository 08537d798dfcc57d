"""The report and a schedule's picture, as Chromium shows them."""

import contextlib
import itertools
import shutil
import time

import kineto
import pytest
import torch
import torch.distributed as dist
from hung_job import hung_job
from playwright.sync_api import sync_playwright
from ranks import run, run_ranks
from test_trace import HOSTILE, SAMPLE, stretto
from torch import nn

from stretto import pipeline

UNITS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1}


@contextlib.contextmanager
def browse(file):
    """The browser reaches no host. It must be closed before a test forks."""
    if not (program := shutil.which("chromium")):
        pytest.skip("drawing a page needs chromium")
    errors = []
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
        browser = playwright.chromium.launch(executable_path=program, args=offline)
        page = browser.new_page(viewport={"width": 1240, "height": 900}, offline=True)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(file.as_uri())
        yield page
        browser.close()
    assert errors == []


def report_of(path, tmp_path):
    assert stretto("trace", "report", path, "-o", tmp_path / "page.html")[0] == 0
    return browse(tmp_path / "page.html")


def cells(page, selector):
    return [row.split("\t") for row in page.locator(f"{selector} tr").all_inner_texts()]


def seconds(text):
    number, _, unit = text.partition(" ")
    return float(number) * UNITS.get(unit, 0)


def view_of(page):
    return [int(ns) / 1e9 for ns in page.get_attribute("#timeline", "data-view").split()]


def colours_of(page):
    return page.eval_on_selector_all(
        "#legend span",
        "all => Object.fromEntries(all.map(each => [each.textContent, each.style.borderColor]))",
    )


def test_names_stay_text(tmp_path):
    kineto.write_training(tmp_path / "kineto", 2, None, name=HOSTILE)
    colours = []
    for path in (SAMPLE, tmp_path / "kineto"):
        with report_of(path, tmp_path) as page:
            page.click("text=Open or close all ranks")
            assert HOSTILE in page.inner_text("#totals")
            assert (page.locator("img").count(), page.title()) == (0, str(path))
            colours.append(colours_of(page)["all_gather"])
    assert colours[0] == colours[1]


def test_256_ranks_fit_on_a_screen_and_their_figures_are_right(tmp_path):
    with report_of(kineto.write_training(tmp_path / "in", 256, 77, steps=6), tmp_path) as page:
        assert page.inner_text("#verdict").startswith("The suspect is rank 77. It is slow")
        closed = page.locator("#timeline").bounding_box()["height"]
        assert closed < 800 and page.evaluate("document.documentElement.scrollWidth") <= 1240
        page.click("#timeline", position={"x": 20, "y": 1})
        assert page.locator("#timeline").bounding_box()["height"] == closed + 2 * 16 + 4
        assert "computation" in colours_of(page)
        # The slow rank waits 25 ms a step, and every other 65.
        assert cells(page, "#waited tbody")[0][:2] == ["77", "150 ms"]
        exposed = 6 * (0.025 + 255 * 0.065)
        assert seconds(cells(page, "#waited tfoot")[0][3]) == pytest.approx(exposed, rel=1e-3)
        totals = [[*map(seconds, row[3:])] for row in cells(page, "#totals tfoot")]
        assert totals == [pytest.approx([exposed, 6 * 256 * 0.005], rel=1e-3)] * 3
        assert f"{cells(page, '#totals tfoot')[0][3]} are exposed" in page.inner_text("#headline")
        # 4 MiB in 10 ms on 8 ranks, and 64 MiB in 20 ms on 256.
        assert [row[3] for row in cells(page, "#bandwidth tbody")] == ["734 MB/s", "3.342 GB/s"]
        for key in "++-":
            page.press("#timeline", key)
            ticks = [*map(seconds, page.get_attribute("#timeline", "data-ticks").split(";"))]
            assert len({f"{b - a:.3e}" for a, b in itertools.pairwise(ticks)}) == 1
            assert f"{ticks[1] - ticks[0]:.3e}"[:5] in ("1.000", "2.000", "5.000")


def recorded(tmp_path, monkeypatch, body):
    monkeypatch.setenv("STRETTO_TRACE", str(tmp_path / "record"))
    monkeypatch.setenv("STRETTO_TRACE_MIB", "1")
    run_ranks(2, body)
    return report_of(tmp_path / "record", tmp_path)


def test_it_opens_on_the_steady_steps_and_names_the_slowest_calls_line(tmp_path, monkeypatch):
    def body(rank, size):
        dist.barrier()
        time.sleep(1.0 * rank)
        dist.broadcast(torch.ones(3), 0)
        for step in range(8):
            for _layer in range(3):
                dist.all_reduce(torch.ones(16))
            time.sleep(0.5 if (rank, step) == (1, 5) else 0.01)
            dist.all_reduce(torch.ones(1))

    with recorded(tmp_path, monkeypatch, body) as page:
        assert (page.evaluate("timeline.steps.length"), view_of(page)[0] > 1) == (7, True)
        slowest = cells(page, "#slowest tbody")[0]
        assert slowest[1:4] == ["0", "all_reduce(float32[1], sum)", 'group "default_pg", call 26']
        assert f"test_report.py:{body.__code__.co_firstlineno + 8} in" in slowest[4]
        page.click("text=Whole trace")
        assert view_of(page)[0] == 0


class Slow(nn.Linear):
    def forward(self, x):
        time.sleep(0.02)
        return super().forward(x)


def test_a_pipelines_actions_and_bubbles_are_drawn(tmp_path, monkeypatch):
    def body(rank, size):
        stages = {stage: Slow(4, 4) for stage in pipeline.stages("zb-h1")}
        pipe = pipeline.Pipeline(stages, schedule="zb-h1", microbatches=2, loss_fn=nn.MSELoss())
        for _ in range(3):
            pipe.step(torch.ones(4, 4), torch.ones(4, 4))

    with recorded(tmp_path, monkeypatch, body) as page:
        labels = page.evaluate("lanes[1].work.map((action) => action.label)")
        assert sorted(labels) == sorted([f"1{kind}{batch}" for kind in "FIW" for batch in "01"] * 3)
        assert {"F forward", "I input gradient", "W weight gradient"} <= {*colours_of(page)}
        assert (page.evaluate("timeline.steps.length"), page.evaluate("timeline.inferred")) == (
            3,
            False,
        )
        head, first, _ = cells(page, "#waited")[:3]
        # The first stage waits for one forward of the second.
        assert head[-1] == "bubble rate" and float(first[-1].rstrip("%")) > 0


def test_a_hang_opens_on_the_verdict_and_the_graph_of_waits(tmp_path):
    job = hung_job(1, (4, 16, 4), ["frozen"], steps=6)
    with report_of(job.write_dumps(tmp_path / "dumps"), tmp_path) as page:
        assert page.locator("#verdict").bounding_box()["y"] < 120
        assert page.inner_text(".node.suspect b") == f"rank {job.shown()[0]}"
        assert 3 < page.locator(".node").count() <= page.locator("#waits path").count() + 1 < 40
        assert "train.py:" in page.inner_text("#waits")
        assert page.inner_text("#buttons button >> nth=0") == "The hang"


def test_a_schedules_picture_fits_the_window(tmp_path):
    plan = run("stretto", "schedule", "build", "dualpipev", "--ranks=4", "--microbatches=10").stdout
    (tmp_path / "plan.csv").write_text(plan)
    assert (
        stretto("schedule", "show", tmp_path / "plan.csv", "--svg", tmp_path / "plan.svg")[0] == 0
    )
    with browse(tmp_path / "plan.svg") as page:
        edges = page.eval_on_selector_all(
            "rect, text", "all => all.map((each) => each.getBoundingClientRect().right)"
        )
        assert 1200 < max(edges) <= 1240
        # One more is in the legend.
        assert page.locator("rect[fill=none]").count() == plan.count("OVERLAP_F_B") + 1 > 1
