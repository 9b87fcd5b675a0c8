"""The timeline page, in a real browser, and the trace."""

import json
import shutil
from dataclasses import replace

from plan import workloads
from playwright.sync_api import sync_playwright

from shardweave.plan import search
from shardweave.plan.layout import Layout
from shardweave.plan.program import Choices
from shardweave.plan.schedules import catalog

HOSTILE = "</script><img src=x onerror=alert(1)>"


def plan_of(ranks, microbatches):
    workload = workloads.chain([(0.01, 0.01, 0.01)] * 2 * ranks)
    structure = workload.structure
    groups = (replace(structure.groups[0], name=HOSTILE), *structure.groups[1:])
    workload = replace(
        workload,
        structure=replace(structure, segments=(HOSTILE, *structure.segments[1:]), groups=groups),
    )
    stages = 2 * ranks
    cuts, kept, pace = tuple(range(stages + 1)), frozenset(range(stages)), ((0.01,) * 3,) * stages
    choices = Choices(cuts, ("none",) * stages, kept, 1, 2**22, 1, pace)
    schedule = catalog.make("zbv", ranks, microbatches, None, effort=0)
    return search.assemble(
        workload, workloads.machine(Layout(pipeline=ranks, shard=2)), schedule, choices
    )


def test_the_page_is_self_contained_and_usable_at_32_stages_and_256_micro_batches(tmp_path):
    plan_of(16, 256).to_html(tmp_path / "plan.html")
    with sync_playwright() as playwright:
        # Without one on the path, Playwright's own is used: `playwright install chromium`.
        path = next(
            filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
        )
        page, problems = playwright.chromium.launch(executable_path=path).new_page(), []
        page.on("pageerror", problems.append)
        page.on(
            "request",
            lambda request: request.url.endswith("plan.html") or problems.append(request.url),
        )
        page.goto((tmp_path / "plan.html").as_uri())
        assert (
            page.evaluate("lanes.filter(lane => !lane.wire).map(lane => lane.bars.length)")
            == [1536] * 16
        )
        canvas = page.locator("#timeline")
        canvas.hover(position={"x": 121, "y": 32})
        page.mouse.wheel(0, -2400)
        page.wait_for_function("to - from < total / 100")
        canvas.hover(position={"x": 300, "y": 33})
        assert (
            page.locator("#tip").inner_text().startswith(f"F of {HOSTILE} (stage 0, micro-batch ")
        )
        assert HOSTILE in page.locator("#buckets").inner_text()
        assert not problems and not page.locator("img").count()


def test_the_trace_has_every_pass(tmp_path):
    plan_of(2, 3).to_perfetto(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    passes = [event for event in events if event.get("cat") in ("F", "B", "W")]
    assert [round(event["dur"]) for event in passes] == [10_000] * 36
