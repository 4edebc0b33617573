import numpy as np
import pytest

import shardmill as sm
from shardmill.beam_pipelines import convert
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.tuning import TUNING
from shardmill.recipe.loading import apply_flags
from tests.beam_pipelines.reference import run
from tests.reference import read_column, write_numbered_rows


@pytest.fixture
def parse_recipe(monkeypatch, tmp_path):
    """The recipe that `convert` would run, for some flags over a recipe file."""

    def parse_recipe(arguments, text="sample: row"):
        recipes = []
        monkeypatch.setattr(
            convert, "run_command", lambda r, f, _: recipes.append(apply_flags(r, f))
        )
        (tmp_path / "recipe.yaml").write_text(text)
        run("convert", "--recipe", tmp_path / "recipe.yaml", *arguments.split())
        return recipes[0]

    return parse_recipe


@pytest.mark.parametrize(
    ("key", "arguments", "expected"),
    [
        ("overwrite", "--overwrite=False", (False, False, None)),
        ("overwrite", "--overwrite=False --append=True", (False, True, None)),
        ("overwrite", "--append", (False, True, None)),
        ("overwrite", "--append=False", (True, False, None)),
        ("append", "--overwrite=no", (False, True, None)),
        ("decode", "--decode=False", (False, False, False)),
    ],
)
def test_boolean_flag_overrides_recipe(parse_recipe, key, arguments, expected):
    recipe = parse_recipe(arguments, f"{key}: true")
    assert (recipe.overwrite, recipe.append, recipe.decode) == expected


def test_overwrite_false_keeps_dataset(tmp_path):
    inputs, out = write_numbered_rows(tmp_path, 5), tmp_path / "out"
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"input: {inputs}\noutput: {out}\nsample: row\noverwrite: true")
    sm.convert(recipe, workers=1, progress=False)
    with pytest.raises(ShardmillError, match="Replace it with --overwrite"):
        run("convert", "--recipe", recipe, "--limit", 2, "--overwrite=False")
    assert len(read_column(out, "id")) == 5


@pytest.mark.parametrize(
    "arguments", ["--features x y,z", "--attrs a b", "--keep_splits a b", "--split a=.5 b=.5"]
)
def test_repeated_list_flag_accumulates(parse_recipe, arguments):
    flag, first, second = arguments.split()
    assert parse_recipe(f"{flag} {first} {flag} {second}") == parse_recipe(
        f"{flag} {first},{second}"
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "--output=a --output=b",
        "--limit=2 --limit=3",
        "--overwrite=False --overwrite",
        "--normalize=x:0 --normalize=x:1",
        "--min_nonzero=x=.1 --min_nonzero=x=.2",
    ],
)
def test_repeated_flag_rejects_only_conflicting_values(parse_recipe, arguments):
    first = arguments.split()[0]
    assert parse_recipe(f"{first} {first}") == parse_recipe(first)
    with pytest.raises(UsageError, match=first.partition("=")[0]):
        parse_recipe(arguments)


@pytest.mark.parametrize(
    ("pipeline", "expected", "unexpected"),
    [
        ("convert", "set aside (0)", "(half)"),
        ("scenes", "set aside (half)", "(256MB)"),
        ("reshard", "sample or file", "attribute"),
        ("gqn", "gqn BASE_DIR DATASET [FLAGS]", "--shuffle"),
        ("pyramid", "pyramid [KEY VALUE]... [FLAGS]", "the same"),
    ],
)
def test_help_is_specific_to_pipeline(capsys, pipeline, expected, unexpected):
    with pytest.raises(SystemExit):
        run(pipeline, "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert expected in text and unexpected not in text


def test_preflight_fails_if_all_samples_are_filtered(tmp_path, monkeypatch):
    for index in range(2):
        np.save(tmp_path / f"{index}.npy", np.zeros((20, 3)))
    arguments = "--input", tmp_path, "--sample=row", "--min_nonzero=data=0.5", "--preflight"
    with pytest.raises(ShardmillError, match="no sample to write"):
        run("convert", *arguments)
    monkeypatch.setattr(TUNING, "trial_partition_count", 1)
    run("convert", *arguments)
