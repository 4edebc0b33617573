"""Datasets of release 0.1.0 open with the values that their inputs define."""

import json

import pytest

from tests.compatibility.references import assert_matches_inputs
from tests.compatibility.restoring import FIXTURES_DIRECTORY, list_fixtures, serialize_samples


@pytest.mark.parametrize("name", [*list_fixtures("unchanged"), "changed/python_recipe"])
def test_dataset_opens_with_the_values_of_its_inputs(name):
    assert_matches_inputs(FIXTURES_DIRECTORY / name)


@pytest.mark.parametrize("name", list_fixtures("changed"))
def test_dataset_opens_with_its_recorded_values(name):
    directory = FIXTURES_DIRECTORY / name
    expected = json.loads((directory / "values.json").read_text())
    assert serialize_samples(directory / "output") == expected
