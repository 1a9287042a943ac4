"""Timelines, the trace, the SVG chart, and the HTML page in a real browser."""

import json
import shutil
from collections import defaultdict
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from runtime.engine.history import Phase
from runtime.files import to_json
from runtime.report import timeline
from runtime.report.dumps import DeviceRow, HistoryRow, Run

HOSTILE = '</script><img src=x onerror="window.hit=1">&{{7*7}}'


def chunk(task, device, start, end, write=0, read=0, kernel="k"):
    spans = {"write": (start, start + write), "kernel": (start + write, end - read), "read": (end - read, end)}
    phases = {name: Phase(a, b, b - a) for name, (a, b) in spans.items() if a < b}
    return HistoryRow(task, kernel, device, (task,), (64,), start, end, 0, 0, phases, write, end - start, read)


def run_of(history, follows=(), name="a device"):
    devices = [DeviceRow(id, id[:3], name, False, name, 1, 1, 1, False) for id in ("gpu0", "cpu0")]
    times = {"makespan_s": max(row.end_s for row in history), "analysis_s": 0, "build_s": 0, "data_s": 0}
    return Run(
        version=1, job=name, selector=name, devices=devices, history=history, follows=follows, notes=[name], **times
    )


# 2 waits for 0, on another device. 1 ends later than 0, but nothing waits for it.
DIAMOND = [
    chunk(0, "cpu0", 0, 3),
    chunk(1, "cpu0", 3, 4.5),
    chunk(2, "gpu0", 4, 8, write=1, read=1),
    chunk(3, "gpu0", 6, 10, write=1),
]


def test_the_critical_path_follows_dependencies_and_queues():
    assert timeline.critical_path(run_of(DIAMOND, [[], [], [0], []])) == [0, 2, 3]
    assert timeline.critical_path(run_of(DIAMOND, [[], [], [0, 1], []])) == [0, 1, 2, 3]


def test_idle_gaps_and_lanes():
    run = run_of([*DIAMOND, chunk(4, "gpu0", 8, 9)])
    assert timeline.idle_spans(run) == {"gpu0": [(0, 4)], "cpu0": [(4.5, 10)]}
    lanes = [(lane.device, lane.phase, [bar.row for bar in lane.bars]) for lane in timeline.lanes(run)]
    assert lanes[:3] == [("gpu0", "write", [2, 3]), ("gpu0", "kernel", [2, 3]), ("gpu0", "kernel", [4])]


def test_a_run_writes_all_three(tandem, tmp_path):
    paths = {option: tmp_path / "new" / f"run{option}" for option in ("--report", "--trace", "--svg")}
    options = [word for pair in paths.items() for word in pair]
    summary = tandem("run", "example:atax", "--standin-gpu", "--select", "dynamic", "--json", *options).json
    assert summary["follows"] == [[], [0]] and "Roofline" in paths["--report"].read_text()
    assert "atax_columns" in "".join(ElementTree.parse(paths["--svg"]).getroot().itertext())
    threads = defaultdict(list)
    for event in json.loads(paths["--trace"].read_text())["traceEvents"]:
        threads[event.get("tid")] += [event] if event["ph"] == "X" else []
    assert sum(map(len, threads.values())) == sum(len(row["phases"]) for row in summary["history"])
    assert all(a["ts"] + a["dur"] <= b["ts"] for events in threads.values() for a, b in pairwise(events))


def test_no_input_is_overwritten(tandem, write):
    path = write("dump.json", before := to_json(run_of(DIAMOND)))
    for target in (path, path.parent, source := write("k.cl", "// mine"), path.with_name("out.npy")):
        assert tandem("report", path, "--trace", target).status == 2
    assert (path.read_bytes(), source.read_text()) == (before, "// mine")
    for _ in range(2):
        assert tandem("report", path, *(f"--{kind}={path}.{kind}" for kind in ("out", "svg", "trace"))).status == 0


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tandem, write):
    """Opens a run's report with the network off. Any error, or request for another file, fails the test."""
    page, problems = browser.new_context(offline=True, viewport={"width": 1168, "height": 800}).new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))

    def show(run):
        path = write("dump.json", to_json(run))
        html, svg = path.with_suffix(".html"), path.with_suffix(".svg")
        assert tandem("report", path, "-o", html, "--svg", svg).status == 0
        assert ElementTree.parse(svg) and svg.stat().st_size < 1e6
        page.on("request", lambda request: request.url == html.as_uri() or problems.append(request.url))
        page.goto(html.as_uri())
        return page

    yield show
    page.close()
    assert not problems


def point(page, share, y):
    """The tip at a share of the chart's 1000 pixels."""
    box = page.locator("canvas").bounding_box()
    page.mouse.move(box["x"] + 96 + 1000 * share, box["y"] + y)
    return page.locator("#tip").text_content()


def view(page):
    page.evaluate("new Promise(requestAnimationFrame)")
    return page.locator("#view").text_content()


def test_the_chart_can_be_read_zoomed_and_panned(show):
    page = show(run_of(DIAMOND, [[], [], [0], []]))
    assert point(page, 0.6, 40).startswith("2 k on gpu0: kernel\n2.00 s from 5.00 s")
    assert "write" in point(page, 0.45, 22) and "idle" in point(page, 0.2, 40) and "critical" in point(page, 0.1, 4)
    pixel = "c => [...c.getContext('2d').getImageData(696, 48, 1, 1).data]"
    assert page.locator("canvas").evaluate(pixel) == [0x00, 0x72, 0xB2, 255]
    page.get_by_text("Zoom in").click()
    assert view(page) == "2.50 s to 7.50 s"
    point(page, 0.5, 40)
    page.mouse.down()
    point(page, 0.3, 40)
    page.mouse.up()
    assert view(page) == "3.50 s to 8.50 s"
    page.keyboard.press("0")
    assert view(page).endswith("to 10.0 s")


def test_one_of_100_000_chunks_can_be_found(show):
    history = [chunk(n, ("gpu0", "cpu0")[n % 2], n * 1e-4, (n + 1.9) * 1e-4, 2e-5, 2e-5) for n in range(100_000)]
    page = show(run_of(history))
    point(page, 0.5, 40)
    page.mouse.wheel(0, -5000)
    page.wait_for_function("!document.getElementById('view').textContent.startsWith('0')")
    assert point(page, 0.55, 40).startswith("50000 k on gpu0: kernel\n150 µs")


def test_users_text_stays_text(show):
    page = show(run_of([chunk(0, "gpu0", 0, 1, kernel=HOSTILE)], name=HOSTILE))
    assert HOSTILE in point(page, 0.5, 30) and HOSTILE in page.locator("table").first.text_content()
    assert page.evaluate("[window.hit, document.images.length]") == [None, 0]
