"""Steps that another package adds through the entry point group `shardmill.steps`."""

import sys

import pytest

import shardmill as sm
from shardmill.steps import STEPS
from shardmill.steps.notation import format_step, parse_steps
from tests.reference import read_column, write_numbered_rows

PLUGIN_SOURCE = """
from pydantic.dataclasses import dataclass

from shardmill.steps import FeatureStep


@dataclass(frozen=True)
class Multiply(FeatureStep):
    factor: int

    def transform_values(self, values):
        return values * self.factor
"""

ENTRY_POINTS = """
[shardmill.steps]
multiply = step_plugin:Multiply
not_a_class = step_plugin:dataclass
"""


@pytest.fixture(autouse=True)
def install_plugin(tmp_path, monkeypatch):
    metadata_directory = tmp_path / "site-packages" / "step_plugin-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: step-plugin\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    (metadata_directory.parent / "step_plugin.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(metadata_directory.parent)
    vars(STEPS).pop("_entry_points", None)
    yield
    vars(STEPS).pop("_entry_points", None)
    sys.modules.pop("step_plugin", None)


def test_entry_point_step_runs_from_yaml(tmp_path):
    recipe_path = tmp_path / "recipe.yaml"
    recipe_path.write_text(
        f"input: {write_numbered_rows(tmp_path, 3)}\nsample: row\nsteps:\n- multiply: {{id: 3}}\n"
    )
    sm.convert(recipe_path, output=tmp_path / "out", workers=1, progress=False)
    assert read_column(tmp_path / "out", "id").tolist() == [0, 3, 6]


def test_entry_point_step_round_trips_through_notation():
    entry = {"multiply": {"id": 3}}
    assert [format_step(step) for step in parse_steps([entry], None)] == [entry]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"multiply": {"id": "a"}}, "multiply of 'id' got 'a': expected a valid integer"),
        ({"multiplied": {"id": 3}}, "Did you mean 'multiply'"),
        ({"not_a_class": {}}, "is not a dataclass"),
    ],
)
def test_invalid_entry_raises_usage_error(entry, message):
    with pytest.raises(sm.UsageError, match=message):
        sm.Recipe(steps=[entry])
