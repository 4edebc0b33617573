"""The installed package, and the README's commands."""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from shardmill.core.errors import create_missing_extra_error
from tests.reference import read_column

PROJECT = Path(__file__).parents[1]


def run(*arguments, **options):
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("links", [True, False])
def test_wheel_has_one_top_level_package_and_runs_demo(tmp_path, links):
    source, site = tmp_path / "source", tmp_path / "site"
    skipped = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "shardmill-demo")
    shutil.copytree(PROJECT, source, symlinks=True, ignore=skipped)
    for name in () if links else ("beam_pipelines", "transforms"):  # As git leaves them on Windows.
        (source / "shardmill" / name).unlink()
        (source / "shardmill" / name).write_text(f"../{name}")
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"
    run(*pip, "--target", site, source)

    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "shardmill"}
    # With -S, the editable install of this checkout is not importable.
    paths = f"import sys; sys.path += {[str(site), sysconfig.get_path('purelib')]}"
    python = sys.executable, "-S", "-c", f"{paths}; from shardmill.cli import main; main()"
    stdout = run(*python, "demo", cwd=tmp_path)
    assert re.search(r"found +24 .*written +20\n.*missing companion", stdout, re.DOTALL)
    run(*python, "report", "shardmill-demo/dataset", cwd=tmp_path)


@pytest.mark.slow
def test_readme_examples_run(tmp_path, monkeypatch):
    readme = (PROJECT / "README.md").read_text()
    (tmp_path / "examples").symlink_to(PROJECT / "examples")
    monkeypatch.chdir(tmp_path)
    (block,) = [block for block in readme.split("```")[1::2] if "shardmill convert" in block]
    for line in block.strip().splitlines():
        program, *argv = shlex.split(line, comments=True)
        run(sys.executable, *{"python": [], "shardmill": ["-m", "shardmill"]}[program], *argv)
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    assert abs(np.nanstd(read_column("out", "energy", "train")) - 1) < 1e-6


def test_a_missing_extra_names_its_packages():
    assert re.search(
        r"pip install 'torch>=[\d.]+'\n", str(create_missing_extra_error("This", "torch"))
    )


def test_a_missing_extra_respects_environment_markers():
    command = (
        str(create_missing_extra_error("This", "tensorflow")).splitlines()[0].partition("Run: ")[2]
    )
    assert [Requirement(word).name for word in shlex.split(command)[2:]] == ["tensorflow"]


@pytest.mark.parametrize(
    "command", ["export tft 'my data'", "preprocess --input 'my data' --module_file module.py"]
)
def test_tft_commands_give_the_python_3_13_setup(command, tmp_path):
    (tmp_path / "module.py").touch()
    arguments = [sys.executable, "-m", "shardmill", *shlex.split(command), "--output", "out"]
    result = subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 1
    assert "tf.Transform, which needs Python 3.13" in result.stderr
    assert "python3.13 -m venv" in result.stderr
    assert f"/bin/shardmill {command} --output out\n" in result.stderr
    assert not (tmp_path / "out").exists()


def test_doc_links_resolve():
    for page in [*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
