"""The report, as Chromium renders it."""

import json
import os
import re
import shutil
import subprocess
import urllib.request

import h5py
import numpy as np
import pytest

import shardmill
from shardmill.cli.commands import report
from shardmill.core.errors import UsageError
from shardmill.core.tuning import TUNING

UNSAFE_NAME = '"><img src=x onerror=alert(1)>{{ 7 * 7 }}'


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    random = np.random.default_rng(0)
    images = random.integers(1, 256, (40, 16, 16, 3), "u1")
    images[::8, :8] = 0
    with h5py.File(directory / f"{UNSAFE_NAME}.h5", "w") as file:
        file.update(image=images, signal=random.normal(size=(40, 50)), row=np.arange(40))
        file.update(gaps=np.full(40, np.nan), huge=np.tile([-1e308, 1e308], 20))
        file[UNSAFE_NAME] = np.array([UNSAFE_NAME, "</table><script>alert(1)</script>"] * 20, "S")
    (directory / "broken.h5").write_text("no HDF5")
    recipe = shardmill.Recipe(
        input=directory / "*.h5",
        sample="row",
        steps=[shardmill.MinNonzero("image", 0.8)],
        split="train=0.5,test=0.5",
        split_by="order",
        normalize="signal",
        max_invalid=1,
        records_per_shard=10,
    )
    shardmill.convert(recipe, output=directory / "out", workers=1, progress=False)
    return directory / "out"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Sends a command to a WebDriver session, and returns its value."""
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not installed")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags = [*flags.split(), "--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path_factory.mktemp('profile')}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    with subprocess.Popen([driver, "--port=0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            ports = (re.search(r"successfully on port (\d+)", line) for line in server.stdout)
            url = f"http://127.0.0.1:{next(filter(None, ports))[1]}/session"
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def send_command(path, method="POST", **body):
                request = urllib.request.Request(
                    url + path, json.dumps(body).encode(), method=method
                )
                return json.load(opener.open(request))["value"]

            options = {"goog:chromeOptions": {"binary": chromium, "args": flags}}
            url += "/" + send_command("", capabilities={"alwaysMatch": options})["sessionId"]
            yield send_command
            send_command("", "DELETE")
        finally:
            server.terminate()


@pytest.mark.slow
def test_report_renders_in_chromium(dataset, browser):
    def evaluate_script(expression):
        return browser("/execute/sync", script=f"return {expression}", args=[])

    def query_all(selector, expression="e.innerText"):
        return evaluate_script(
            f"[...document.querySelectorAll({selector!r})].map(e => {expression})"
        )

    assert report.main([str(dataset)]) == 0
    browser("/url", url=(dataset / "report.html").as_uri())
    totals = query_all("#found, #written, #filtered, #invalid", "e.firstChild.data")
    assert totals == ["41", "35", "5", "1"]
    cards = dict(
        zip(
            query_all(".feature h3", "e.firstChild.data.trim()"), query_all(".feature"), strict=True
        )
    )
    rows = np.array([row for row in range(20) if row % 8])
    assert f"train\t{rows.mean():.4g}\t{rows.std():.4g}\t1\t19\t0" in cards["row"]
    assert cards["gaps"].split()[-1] == "18"
    assert "</table><script>alert(1)</script>" in cards[UNSAFE_NAME]
    assert f"{UNSAFE_NAME}.h5[8]" in query_all("#rejections code")
    assert len(query_all("#rejections img[alt^=image]")) == 4
    assert len(query_all("#features img[alt^='image of']")) == 8
    assert len(query_all("#features .mean img")) == 2
    assert len(query_all("#shards rect")) == 4
    assert all(query_all("polygon", "e.getBoundingClientRect().height > 50"))
    assert all(query_all("img", "e.src.startsWith('data:') && e.naturalWidth > 0"))
    assert query_all("script, [onerror], link, iframe") == []
    assert evaluate_script("performance.getEntriesByType('resource').length") == 0
    for width in (1300, 500):
        browser("/window/rect", width=width, height=900)
        assert evaluate_script("document.documentElement.scrollWidth <= window.innerWidth")


def test_report_states_whether_records_are_sampled(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(TUNING, "report_sample_bytes", 10_000)
    for flags, expected in ([], "over a random part (5 of train"), (["--all"], "over every record"):
        report.main([str(dataset), "--output", str(tmp_path / "page.html"), *flags])
        assert expected in (tmp_path / "page.html").read_text()


def test_report_renders_without_source_files(dataset, tmp_path):
    report.main([str(dataset), "--root", str(tmp_path), "--output", str(tmp_path / "page.html")])
    rejections = (tmp_path / "page.html").read_text().partition('id="features"')[0]
    assert "broken.h5" in rejections and "<img" not in rejections


@pytest.mark.parametrize("name", ["manifest.json", "index"])
def test_output_must_be_html(dataset, name):
    with pytest.raises(UsageError, match=r"ends in \.html"):
        report.main([str(dataset), "--output", str(dataset / name)])


def test_timestamps_are_shown_in_full(tmp_path):
    np.save(tmp_path / "times.npy", 1_700_000_000_000.25 + np.arange(10))
    recipe = shardmill.Recipe(input=tmp_path / "times.npy", sample="row", output=tmp_path / "out")
    shardmill.convert(recipe, workers=1, progress=False)
    assert report.main([str(tmp_path / "out")]) == 0
    assert "1,700,000,000,009" in (tmp_path / "out/report.html").read_text()
