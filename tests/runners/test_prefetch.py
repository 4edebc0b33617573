"""The tasks that start before Beam is imported."""

import pytest

from tests.reference import read_column, run_command, write_numbered_rows

pytestmark = pytest.mark.slow

RECIPE = """
import sys
import shardmill as sm

def step(sample):
    return sample | {"has_beam": "apache_beam" in sys.modules}

recipe = sm.Recipe(input="*.h5", output="out", sample="row", steps=[sm.Map(step)], workers=2)
"""


def test_workers_convert_every_row_once_without_beam(tmp_path):
    write_numbered_rows(tmp_path, 3, 4, 5)
    (tmp_path / "recipe.py").write_text(RECIPE)
    result = run_command("convert", "--recipe", "recipe.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert read_column(tmp_path / "out", "id").tolist() == list(range(12))
    assert not read_column(tmp_path / "out", "has_beam").any()
