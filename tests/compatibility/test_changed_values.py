"""A dataset of release 0.1.0 whose values have changed is never extended or called up to date."""

import shutil

import pytest

import shardmill
from tests.compatibility.restoring import list_fixtures, restore_fixture

pytestmark = pytest.mark.slow

EXPECTED_CHANGES = {
    "concatenated_npy": "all of an array's storage",
    "datetime_units": "time units",
    "exif_orientation": "upright",
    "float_group_by": "group_by",
    "int64_fill_value": "fill values",
    "mixed_channels": "one mode",
    "netcdf_default_fill": "fill values",
    "overlapping_tiles": "overlapping tiles",
    "padded_tiles": "padding",
    "palette_mask": "image_mode",
    "python_recipe": "Python version",
    "short_virtual_source": "missing data",
    "split_directories": "no longer a class",
    "symlink_duplicate": "(one|the same) file",
    "time_units": "time units",
}


@pytest.mark.parametrize("name", list_fixtures("changed"))
def test_rerun_append_and_verify_name_the_change(name):
    expected = rf"(?s){EXPECTED_CHANGES[name.removeprefix('changed/')]}.*--overwrite"
    with restore_fixture(name) as fixture:
        recipe_flags = ["--recipe", "recipe.py"] if "recipe.py" in fixture.command else []
        expected_files = fixture.snapshot_output()
        with pytest.raises(shardmill.ShardmillError, match=expected):
            fixture.run_command()
        with pytest.raises(shardmill.ShardmillError, match=expected):
            fixture.run_command("--append")
        with pytest.raises(shardmill.ShardmillError, match=expected):
            fixture.run_verify("--source", *recipe_flags)
        files = fixture.snapshot_output()
        assert {path: files[path] for path in expected_files} == expected_files


@pytest.mark.parametrize("name", ["changed/time_units", "changed/python_recipe"])
def test_overwrite_gives_a_current_dataset(name, capsys):
    with restore_fixture(name) as fixture:
        assert fixture.run_command("--overwrite") == 0
        assert fixture.run_command() == 0
        assert shardmill.open(fixture.output_directory).manifest.format_version == 2
    assert "up to date" in capsys.readouterr().out


def test_append_without_the_old_inputs_keeps_the_image_mode():
    with restore_fixture("unchanged/decoded_images") as fixture:
        shutil.rmtree(fixture.input_directory)
        fixture.add_new_inputs()
        assert fixture.run_command("--append") == 0
        manifest = shardmill.open(fixture.output_directory).manifest
    assert manifest.recipe["features"]["image"]["image_mode"] == "rgb"


def test_append_stops_if_deleted_inputs_may_have_had_another_time_unit():
    with restore_fixture("changed/time_units") as fixture:
        min(fixture.input_directory.iterdir()).unlink()
        fixture.add_new_inputs()
        with pytest.raises(shardmill.ShardmillError, match=r"inputs are gone.*new --output"):
            fixture.run_command("--append")
