import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import publish, tables
from benchmarks.job import Job
from benchmarks.jobs import JOBS
from benchmarks.measure import Measurement
from benchmarks.results import BenchmarkResults, JobResult

COMPARISON_JOBS = {name: job for name, job in JOBS.items() if isinstance(job, Job)}


def create_result(job, seconds=None):
    """Every run takes a second, unless `seconds` gives its repeats."""
    times = {run.name: [1] for run in COMPARISON_JOBS[job].runs} | (seconds or {})
    repeats = {run: [Measurement(value, 100, 100) for value in times[run]] for run in times}
    return JobResult(repeats=repeats, floor_seconds=0.25)


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "images").mkdir()
    shutil.copy(Path(__file__).parents[2] / "docs/benchmarks.md", tmp_path)
    return tmp_path


def publish_results(docs, *saved):
    """The exit code, and the page."""
    paths = [docs / f"{index}.json" for index in range(len(saved))]
    for path, value in zip(paths, saved, strict=True):
        path.write_text(
            BenchmarkResults(**{"hardware": "machine A", "scale": 1} | value).model_dump_json()
        )
    code = publish.main([*map(str, paths), "--docs", str(docs)])
    return code, (docs / "benchmarks.md").read_text()


def test_page_lists_every_job_and_keeps_its_text(docs):
    def strip_tables(page):
        return re.sub(r"(?s)-->.*?<!-- end", "", page)

    before, saved = (
        (docs / "benchmarks.md").read_text(),
        {"jobs": {j: create_result(j) for j in COMPARISON_JOBS}},
    )
    code, page = publish_results(docs, saved)
    assert code == 0 and strip_tables(page) == strip_tables(before)
    assert "Measured on machine A.\nA figure is one run.\n\n" in page
    assert [name for name in COMPARISON_JOBS if f"| `{name}` |" not in page] == []
    assert publish_results(docs, saved) == (0, page)


def test_later_file_overrides_only_complete_jobs(docs):
    first = {
        "rows": create_result("rows", {"tuned script": [3]}),
        "pose": create_result("pose", {"tuned script": [1.5]}),
    }
    second = {
        "rows": create_result("rows", {"shardmill": [1, 9, 2], "tuned script": [8, 8, 8]}),
        "pose": JobResult(repeats={"shardmill": [Measurement(0.1, 1, 1)]}),
    }
    _, page = publish_results(docs, {"jobs": first}, {"jobs": second})
    assert "| 2.00 s | 0.25 s | 0 MB | tuned script | 8.00 s | 4.00x |" in page
    assert "| tuned script | 1.50 s | 1.50x |" in page
    assert "the median of 3 runs" in page
    assert "**Not measured:** `scenes`" in page and "| `scenes` |" not in page
    texts = list(ElementTree.parse(docs / "images/benchmarks.svg").getroot().itertext())
    assert [text for text in texts if text.endswith("x")] == ["4.00x"]


@pytest.mark.parametrize("other", [{"scale": 0.1}, {"hardware": "machine B"}])
def test_results_of_another_scale_or_machine_are_rejected(docs, other):
    before, saved = (docs / "benchmarks.md").read_text(), {"jobs": {"rows": create_result("rows")}}
    assert publish_results(docs, saved, saved | other) == (1, before)


def test_bounds_support_ratios_and_differences():
    start_up = create_result("start-up", {"shardmill": [2.75], "importing Beam": [1.5]})
    text = tables.format_job_table(COMPARISON_JOBS["start-up"], start_up)
    assert "less that of 'importing Beam', 1.50 s: 1.25 s; goal at most 1.00 s, **missed**" in text
    text = tables.format_job_table(
        COMPARISON_JOBS["scaling-rows"], create_result("scaling-rows", {"shardmill": [9]})
    )
    assert "9.00x; goal at most 11.00x, met" in text
