"""What a report gathers, and its page in a real browser."""

import html
import json
import math
import re
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowmill as rm
from rowmill.cli import main
from rowmill.connectors.blocks import FrameBlock
from rowmill.engine.page.histogram import Distribution
from rowmill.engine.page.river import reaches
from rowmill.engine.report import bins
from services.testing import skip_or_fail
from tests import browser
from tests.helpers import csv_rows, save

pytestmark = pytest.mark.usefixtures("working_directory")
ATTACK = "<script>top.ran=1</script><img src=x onerror=top.ran=1>'&amp;</style>"
POINTS = np.random.default_rng(0).random((50, 2))
FLOATS = st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1)


def delivery(edition):
    """In the second, every third row has another note, every fifth another y, and every seventh a bad x."""
    rows = [
        {
            "id": n,
            "x": ATTACK if edition and n % 7 == 0 else str(n / 200),
            "y": 0.5 if edition and n % 5 == 0 else 0.25,
            ATTACK: edition * (n % 3 == 0),
        }
        for n in range(210 + 10 * edition)
    ]
    pl.DataFrame(rows).write_csv(name := f"<b>{edition}.csv")
    return name


def second_push(batch_rows=None, workers=None, state="state"):
    job = (
        rm.Pusher(ATTACK, rejects="rejects.csv", batch_rows=batch_rows)
        .always(rm.changes(state, key="id"))
        .only_if((pl.col("_change") == "same") | (pl.col("id") == ATTACK), "<i>same.csv", rm.stop())
        .always(rm.nearest(rm.Reference.build(POINTS), on=["x", "y"], k=3), "near.csv")
    )
    job.push(delivery(0))
    return job.push(delivery(1), workers=workers)


def test_the_report_agrees_with_the_outputs():
    report = second_push()
    changed = {"x": 30, "y": 42, ATTACK: 70}
    assert report.steps[0].breakdowns == {"Changed rows by column": changed}
    written = Counter()
    for row in csv_rows("near.csv"):
        fraction, exponent = math.frexp(float(row["knn_distance"]))
        written[math.ldexp(math.floor(fraction * 32) / 32, exponent)] += 1
    assert report.steps[4].breakdowns == {"Neighbours by distance": written}
    rejects = csv_rows("rejects.csv")
    assert (report.rejects, len(rejects)) == (32, 32)
    assert report.first_rejects == [row | {"record": int(row["record"])} for row in rejects[:20]]
    assert report.inputs == ["<b>1.csv"]


@pytest.mark.slow
def test_it_is_the_same_at_any_batch_size():
    def facts(report):
        steps = [(step.rows_in, step.rows_out, step.breakdowns) for step in report.steps]
        return steps, report.first_rejects

    assert facts(second_push(3, 2, "a")) == facts(second_push(None, 1, "b"))


def test_the_river_has_no_gaps():
    found = list(reaches(second_push()))
    assert [one.rows_out + one.passing_out for one in found[:-1]] == [one.rows_in + one.passing_in for one in found[1:]]
    assert found[3].passing_in == 220 - len(csv_rows("<i>same.csv"))


def test_reading_and_writing_are_timed(monkeypatch):
    clock = [0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    class Slow(rm.Writer):
        def write(self, rows):
            clock[0] += 7

    def slow_read(block, read=FrameBlock.read):
        clock[0] += 3
        return read(block)

    monkeypatch.setattr(FrameBlock, "read", slow_read)
    report = rm.Pusher().always(rm.row_number(), rm.write(Slow())).push({"n": [1]}, workers=1)
    assert (report.read_seconds, [step.seconds for step in report.steps]) == (3, [0, 7])


def test_a_long_reject_is_cut_short():
    save("in.csv", f"n\n{'x' * 100_000}\n")
    report = rm.Pusher(rejects="bad.csv").always("out.csv").push(rm.read("in.csv", types={"n": int}))
    assert report.first_rejects[0]["text"] == "x" * 500 + "..."
    assert len(report.to_html()) < 20_000


@given(FLOATS, FLOATS)
def test_bins_add_up_and_any_can_be_drawn(some, others):
    step = rm.StepReport("step")
    step.break_down("Sizes", bins(np.array(some)))
    step.break_down("Sizes", bins(np.array(others)))
    assert step.breakdowns["Sizes"] == bins(np.array(some + others))
    page = rm.Report(None, [step]).to_html()
    assert f"{len(some + others)} in all" in page
    assert not re.search(r"\b(nan|inf)\b", page)


@pytest.mark.parametrize("sign", [1, -1])
def test_quantiles_are_close(sign):
    values = sign * np.random.default_rng(1).lognormal(3, 2, 50_000)
    for share in (0.5, 0.95):
        assert Distribution(bins(values)).quantile(share) == pytest.approx(np.quantile(values, share), rel=0.01)


def test_jobs_that_did_little_have_a_page():
    save("in.csv", "id\n1\n")
    job = rm.Pusher().always(rm.changes("state", key="id"), "out.csv")
    assert "Dry run" in job.push("in.csv", dry_run=True).to_html()
    assert "Committed" in job.push("in.csv").to_html()
    assert "Already applied" in job.push("in.csv").to_html()
    assert "Committed" in rm.Pusher(limit=0).push("in.csv").to_html()
    rm.Report("a\0\udcff\u202e", []).to_html("odd/run.html")
    assert r"a\x00\udcff\u202e" in Path("odd/run.html").read_text()


@pytest.mark.parametrize(
    "output",
    [
        lambda: rm.write("postgresql://me:hunter2@127.0.0.1/shop?sslpassword=hunter2", table="t"),
        lambda: rm.write("kafka://127.0.0.1:1/topic", settings={"sasl.password": "hunter2"}),
    ],
)
def test_no_password_is_shown(output):
    [placed] = rm.Pusher().always(output())._job.steps()
    report = rm.Report(None, [rm.StepReport.of(placed)])
    assert "127.0.0.1" in report.to_html()
    assert "hunter2" not in report.to_html() + json.dumps(report.to_dict())


def test_the_command_saves_it():
    arguments = ["changes", delivery(0), "--key", "id", "--state", "state", "-o", "out", "--report"]
    assert main([*arguments, "out/run.html"]) == 0
    assert "<b>210</b> new" in Path("out/run.html").read_text()
    assert main([*arguments, "out/run.html"]) == 0
    assert "<b>210</b> new" in Path("out/run.html").read_text()
    assert "Already applied" in Path("out/run.html").read_text()
    assert main([*arguments, "run.json"]) == 0
    assert json.loads(Path("run.json").read_text())["already_applied"]


@pytest.mark.parametrize(
    ("name", "code"), [("run.txt", 2), ("in.json", 2), ("out.json", 2), ("in.json/run.html", 1), ("folder.html", 1)]
)
def test_a_bad_place_for_it_is_refused_before_the_job_runs(name, code):
    save("in.json", '[{"a": 1}]')
    Path("folder.html").mkdir()
    assert main(["copy", "in.json", "-o", "out.json", "--report", name]) == code
    assert sorted(path.name for path in Path().iterdir()) == ["folder.html", "in.json"]


PROBE = """
addEventListener("load", () => {
  const seen = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, root = page.querySelector(".rowmill");
    const all = (selector, read) => [...page.querySelectorAll(selector)].map(read);
    seen[frame.id] = {
      ran: top.ran === 1,
      active: all("script, img, link, a, iframe, [src], [href], [onerror]", (one) => one.outerHTML),
      background: frame.contentWindow.getComputedStyle(root).backgroundColor.match(/\\d+/g).map(Number),
      overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
      title: page.querySelector("h1").innerText,
      river: all(".river svg", (one) => one.getBBox().width),
      columns: all(".ranked tr", (one) => [one.cells[0].innerText, one.querySelector("i").offsetWidth]),
      bars: all(".bars i", (one) => one.offsetHeight),
      rejects: all(".rejects tbody td:last-child", (one) => one.innerText),
    };
  }
  document.body.textContent = "SEEN" + JSON.stringify(seen) + "SEEN";
});
"""


@pytest.fixture
def _chromium():
    if not browser.CHROMIUM:
        skip_or_fail("run scripts/install-chromium.sh")


@pytest.mark.usefixtures("_chromium")
def test_the_page_in_chromium():
    report = second_push()
    frames = {
        "light": (report.to_html(), "width:1100px;color-scheme:light"),
        "dark": (report.to_html(), "width:1100px;color-scheme:dark"),
        "phone": (report.to_html(), "width:380px"),
        # A notebook has no security policy to fall back on.
        "notebook": (report._repr_html_(), "width:900px"),
    }
    listed = "".join(
        f'<iframe id="{name}" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
        for name, (page, style) in frames.items()
    )
    save("probe.html", f"<!doctype html><meta charset=utf-8><script>{PROBE}</script><body>{listed}")
    seen = json.loads(html.unescape(browser.open_page("probe.html", "--dump-dom").split("SEEN")[-2]))

    assert list(seen) == list(frames)
    for page in seen.values():
        assert (page["ran"], page["active"], page["overflows"], page["title"]) == (False, [], False, ATTACK)
        assert page["rejects"] == [row["text"] for row in csv_rows("rejects.csv")[:20]]
        assert ATTACK in page["rejects"][0]
        assert max(page["bars"]) > 100
    assert min(seen["light"]["background"]) > 200 > 50 > max(seen["dark"]["background"])
    names, widths = zip(*seen["light"]["columns"], strict=True)
    assert names == (ATTACK, "y", "x")
    assert widths[1] / widths[0] == pytest.approx(42 / 70, abs=0.02)
    river = seen["light"]["river"]
    assert river[0] / river[-1] == pytest.approx(220 / len(csv_rows("near.csv")), abs=0.01)
