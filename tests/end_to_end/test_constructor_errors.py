"""Natural spellings of steps work, and any mistake in a constructor is a `UsageError`."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill as sm
from tests.reference import compute_x, convert, read_column, write_numbered_rows

STEP_NAMES = (
    "Cast Drop ExpectDtype ExpectFinite ExpectShape Filter Finite FlatMap InRange Map MapBatch "
    "MinNonzero Rename Reshape Slice Transpose"
)
ARGUMENTS = st.sampled_from(
    [
        *("x", "", "float32", "0:2", 0, 1, -1, 0.5, None, ..., len, np.float32, np.int64(2), b"x"),
        *((0, 1), ["x", "y"], {"x": "f4"}, slice(0, 2), slice("a"), np.arange(2), [[0]], {1}),
    ]
)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (sm.InRange("x", 0, 1), sm.InRange("x", (0, 1))),
        (sm.InRange("x", None, 1), sm.InRange("x", (None, 1))),
        (sm.InRange("x", low=0, high=1), sm.InRange("x", (0, 1))),
        (sm.InRange(feature="x", min=0), sm.InRange("x", bounds=(0, None))),
        (sm.Transpose("x", 1, 0), sm.Transpose("x", (1, 0))),
        (sm.Reshape("x", 2, -1), sm.Reshape("x", (2, -1))),
        (sm.ExpectShape("x", -1, 3), sm.ExpectShape("x", (None, 3))),
        (sm.ExpectDtype("x", np.float32), sm.ExpectDtype("x", ["float32"])),
        (sm.ExpectDtype("x", "f4", np.uint8), sm.ExpectDtype("x", ["float32", "uint8"])),
        (sm.Slice("x", np.s_[..., 0, :3, ::-1]), sm.Slice("x", "..., 0, :3, ::-1")),
    ],
)
def test_equivalent_spellings(step, expected):
    assert step == expected


@pytest.mark.slow
def test_natural_spellings_convert(tmp_path):
    steps = [sm.InRange("id", 1, 3), sm.Reshape("x", 2, 2), sm.Slice("x", np.s_[:, 0])]
    convert(tmp_path / "out", write_numbered_rows(tmp_path, 6), sample="row", steps=steps)
    expected = compute_x([1, 2, 3]).reshape(3, 2, 2)[:, :, 0]
    np.testing.assert_array_equal(read_column(tmp_path / "out", "x"), expected)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: sm.InRange("x", 1, 0), "invalid bounds .*the lower first"),
        (lambda: sm.InRange("x", 0), "invalid bounds 0: too few items"),
        (lambda: sm.InRange("x", 0, high=1), "'bounds' twice"),
        (lambda: sm.InRange("x"), "missing .*'bounds'"),
        (lambda: sm.Cast("x", "f4", dtpe=1), "Did you mean 'dtype'"),
        (lambda: sm.Drop("x", "y"), "one feature"),
        (lambda: sm.Rename({"x": "y"}), "one feature"),
        (lambda: sm.ExpectShape("x", (2, 3), (4, 5)), "too many"),
        (lambda: sm.Map("x", len), r"Map\(function\): too many"),
        (lambda: sm.Filter("x", len), "takes a function"),
        (lambda: sm.Filter(len, 3), "reason must be a str"),
        (lambda: sm.Recipe(num_shard=2), "Did you mean 'num_shards'"),
        (lambda: sm.Recipe(workers=0), "^workers: .*found 0"),
        (lambda: sm.Recipe("*.h5"), "only keyword arguments"),
        (lambda: sm.Recipe(steps=[sm.Finite]), r"call Finite\(...\)"),
        (lambda: sm.Recipe(overwrite=True, append=True), "only one of"),
        (lambda: sm.Recipe().updated(limit=-1), "^limit: "),
        (lambda: setattr(sm.Recipe(), "output", "out"), r"updated\(output="),
    ],
)
def test_invalid_argument_is_usage_error_and_value_error(construct, message):
    with pytest.raises(sm.UsageError, match=message) as caught:
        construct()
    assert isinstance(caught.value, ValueError)
    assert "pydantic" not in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("name", STEP_NAMES.split())
@given(st.lists(ARGUMENTS, max_size=3), st.booleans())
def test_step_is_valid_or_raises_usage_error(name, arguments, names_feature):
    try:
        step = getattr(sm, name)(*(["x"] if names_feature else []), *arguments)
    except sm.UsageError as error:
        assert name in str(error)
    else:
        assert sm.Recipe(steps=[step]).steps == (step,)


@pytest.mark.parametrize("key", sm.Recipe.model_fields)
@given(ARGUMENTS)
def test_recipe_is_valid_or_raises_usage_error(key, value):
    try:
        assert key in sm.Recipe(**{key: value}).model_fields_set
    except sm.UsageError as error:
        assert "pydantic" not in str(error)


def test_error_in_recipe_file_names_its_line(tmp_path):
    (tmp_path / "recipe.py").write_text("import shardmill\nstep = shardmill.Cast('x', 'text')")
    with pytest.raises(sm.UsageError, match=r"recipe\.py, line 2: Cast.*numeric dtype"):
        sm.load_recipe(str(tmp_path / "recipe.py"))
