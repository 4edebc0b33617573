"""Commands of release 0.1.0 still work on the datasets that it wrote."""

import shutil

import pytest

import shardmill
from shardmill.cli.commands import verify
from tests.compatibility.references import assert_matches_inputs, read_stored_samples
from tests.compatibility.restoring import FIXTURES_DIRECTORY, list_fixtures, restore_fixture

pytestmark = pytest.mark.slow

UNCHANGED = list_fixtures("unchanged")
PREPROCESS, GQN, PYRAMID = "unchanged/preprocess", "unchanged/gqn", "unchanged/pyramid"


def list_unchanged_except(*excluded_names):
    return [name for name in UNCHANGED if name not in excluded_names]


def list_stored_sources(fixture):
    return [(split, source) for split, source, _ in read_stored_samples(fixture.output_directory)]


@pytest.mark.parametrize("name", [*UNCHANGED, *list_fixtures("changed")])
def test_checksums_verify(name):
    assert verify.main([str(FIXTURES_DIRECTORY / name / "output")]) == 0


@pytest.mark.parametrize("name", list_unchanged_except(PREPROCESS, GQN))
def test_dataset_verifies_against_its_source(name, capsys):
    with restore_fixture(name) as fixture:
        assert fixture.run_verify("--source", "--all") == 0
    assert "found no difference" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["unchanged/rows", "unchanged/scenes"])
def test_dataset_verifies_against_a_moved_source(name, tmp_path, capsys):
    shutil.copytree(FIXTURES_DIRECTORY / name, tmp_path, dirs_exist_ok=True)
    assert verify.main([str(tmp_path / "output"), "--all", "--root", str(tmp_path / "input")]) == 0
    assert "found no difference" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", [*list_unchanged_except(PREPROCESS), pytest.param(PREPROCESS, marks=pytest.mark.tft)]
)
def test_rerun_is_up_to_date_and_changes_no_file(name, capsys):
    with restore_fixture(name) as fixture:
        expected_files = fixture.snapshot_output()
        assert fixture.run_command() == 0
        assert fixture.snapshot_output() == expected_files
    assert "up to date" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", list_unchanged_except(PREPROCESS, PYRAMID, "unchanged/calorimeter")
)
def test_append_adds_new_inputs_and_keeps_old_shards(name):
    with restore_fixture(name) as fixture:
        old_files, old_sources = fixture.snapshot_output(), list_stored_sources(fixture)
        fixture.add_new_inputs()
        assert fixture.run_command("--append") == 0

        files, sources = fixture.snapshot_output(), list_stored_sources(fixture)
        assert set(old_sources) < set(sources)
        old_shards = [path for path in old_files if ".tfrecord" in path or path.endswith(".pt.gz")]
        assert old_shards
        assert all(files[path] == old_files[path] for path in old_shards)
        appended_sources = {source for _, source in set(sources) - set(old_sources)}
        assert_matches_inputs(fixture.directory, appended_sources)
        assert fixture.run_verify(*([] if name == GQN else ["--source", "--all"])) == 0

        assert fixture.run_command("--append") == 0
        assert fixture.snapshot_output() == files


def test_calorimeter_rejects_append_since_it_splits_by_order():
    with restore_fixture("unchanged/calorimeter") as fixture:
        expected_files = fixture.snapshot_output()
        fixture.add_new_inputs()
        with pytest.raises(shardmill.UsageError, match="append"):
            fixture.run_command("--append")
        assert fixture.snapshot_output() == expected_files
