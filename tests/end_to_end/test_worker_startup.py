"""How local workers start, and which of the user's code and state reaches them."""

import os
import subprocess
import sys

import numpy as np
import pytest

import shardmill as sm
from tests.reference import convert, read_column, run_command, write_numbered_rows

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 300
RECIPE = """
import shardmill as sm
recipe = sm.Recipe(input="*.h5", output="out", sample="row", steps=[sm.Map(step)], workers=2)
"""


def run_recipe(directory, source, **environment):
    write_numbered_rows(directory, 3, 3)
    (directory / "recipe.py").write_text(source + RECIPE)
    env = os.environ | {"PYTHONWARNINGS": "always:This process:DeprecationWarning", **environment}
    env.pop("OPENBLAS_NUM_THREADS", None)
    result = run_command(
        "convert", "--recipe", "recipe.py", cwd=directory, env=env, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 0, result.stderr
    assert "fork" not in result.stderr
    return read_column(directory / "out", "y").tolist()


def test_single_threaded_command_forks(tmp_path):
    source = """
def step(sample):
    with open("/proc/self/cmdline") as file:
        return {"y": "--recipe" in file.read()}
"""
    assert run_recipe(tmp_path, source) == [True] * 6


def test_recipe_that_has_used_openmp(tmp_path):
    source = """
import numpy as np
from sklearn.cluster import KMeans

points = np.repeat([[0.0] * 4, [20.0] * 4], 2000, axis=0)
model = KMeans(2, init=points[[0, -1]], n_init=1).fit(points)

def step(sample):
    return {"y": model.predict(np.tile(sample["x"].astype(float), (2000, 1)))[0]}
"""
    # Row n is n * (1, 2, 3, 4), so row 4 is equally far from both centres.
    labels = run_recipe(tmp_path, source, OMP_NUM_THREADS="2")
    assert (labels[:4], labels[5]) == ([0] * 4, 1)


def test_script_with_thread_pool_and_module_state(tmp_path):
    write_numbered_rows(tmp_path, 3, 3)
    (tmp_path / "settings.py").write_text(
        """
import threading
from concurrent.futures import ThreadPoolExecutor

POOL, LOCK, MISSING = ThreadPoolExecutor(1), threading.Lock(), object()
SCALE, OFFSETS = 1, {"x": 0}

class Options:
    sign = 1

def compute_value(value, default=MISSING, offsets=OFFSETS):
    assert default is MISSING
    return Options.sign * (POOL.submit(int, value).result() * SCALE + offsets["x"])
"""
    )
    script = """
import settings
settings.compute_value(0)
settings.SCALE, settings.OFFSETS["x"], settings.Options.sign = 10, 5, -1

def step(sample):
    from settings import compute_value
    return {"y": compute_value(sample["id"])}
"""
    # The conversion runs while its module is imported, with no `__main__` guard.
    (tmp_path / "job.py").write_text(script + RECIPE + "sm.convert(recipe, progress=False)")
    warnings = "-Walways:This process:DeprecationWarning"
    result = subprocess.run(
        [sys.executable, warnings, "-c", "import job"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert read_column(tmp_path / "out", "y").tolist() == [-(10 * row + 5) for row in range(6)]


def test_cached_and_annotated_helpers_reach_workers(tmp_path):
    # From Python 3.14, annotations are evaluated lazily.
    header = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    source = """
import abc, dataclasses, functools, typing

if typing.TYPE_CHECKING:
    from numpy import ndarray

@functools.cache
def compute_fibonacci(n: int) -> ndarray:
    return n if n < 2 else compute_fibonacci(n - 1) + compute_fibonacci(n - 2)

@functools.singledispatch
def get_offset(value):
    return 0

get_offset.register(int, lambda value: 1000)

class Base(abc.ABC):
    scale: int = 10

class Pair(typing.NamedTuple):
    first: int

@dataclasses.dataclass(frozen=True)
class Scaler(Base):
    unused: ndarray = None

    @functools.lru_cache(maxsize=2, typed=True)
    def apply_scale(self, value):
        return value * self.scale

def step(sample: dict[str, ndarray]):
    value = Pair(compute_fibonacci(int(sample["id"]))).first
    return {"y": Scaler().apply_scale(value) + get_offset(value)}
"""
    assert run_recipe(tmp_path, header + source) == [1000 + 10 * n for n in (0, 1, 1, 2, 3, 5)]


@pytest.mark.parametrize(
    ("metadata", "is_library"),
    [
        ({"{name}-1.0.dist-info/RECORD": "{name}/__init__.py,,\n"}, True),
        (
            {"other-1.0.dist-info/INSTALLER": "", "other-1.0.dist-info/top_level.txt": "{name}"},
            True,
        ),
        ({"{name}-1.0-py3.13.egg-info/top_level.txt": "{name}\n"}, True),
        ({"{name}-1.0.dist-info/RECORD": "__editable__.{name}-1.0.pth,,\n"}, False),
        ({"{name}.egg-info/top_level.txt": "{name}\n"}, False),
        ({"other-1.0.dist-info/RECORD": "other/__init__.py,,\n"}, False),
    ],
    ids=["target", "no RECORD", "setup.py install", "editable", "develop", "beside a library"],
)
def test_only_user_code_is_fingerprinted(tmp_path, monkeypatch, metadata, is_library):
    name, directory = f"package_{tmp_path.name}", tmp_path / "modules"
    source = "def double_ids(sample):\n    return {'y': sample['id'] * 2}\n"
    for path, text in (metadata | {"{name}/__init__.py": ""}).items():
        file = directory / path.format(name=name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text.format(name=name))
    (directory / name / "__init__.py").write_text(source)
    monkeypatch.syspath_prepend(directory)
    package = __import__(name)
    keys = {"sample": "row", "steps": [sm.Map(lambda sample: package.double_ids(sample))]}
    inputs = write_numbered_rows(tmp_path, 3)
    first = convert(tmp_path / "first", inputs, **keys)
    (directory / name / "added.py").write_text("VALUE = 1")
    second = convert(tmp_path / "second", inputs, **keys)
    assert (first.settings_hash == second.settings_hash) == is_library
    np.testing.assert_array_equal(read_column(tmp_path / "second", "y"), [0, 2, 4])
