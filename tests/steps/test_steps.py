import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import shardmill as sm
from shardmill.core.batch import Batch, InputFile, Keys, Rejected, SourceLocation
from shardmill.core.file_info import FileInfo
from shardmill.steps.base import get_required_names, run_steps


def apply_steps(column, *steps):
    """The kept values of `x` by row, and the rejections by row."""
    rows, no_parts = np.arange(len(column)), np.full(len(column), -1)
    keys = Keys(
        (SourceLocation(InputFile("a.h5", FileInfo("/a.h5", 1))),), rows * 0, rows, no_parts
    )
    kept, rejected = {}, {}
    for outcome in run_steps(steps, Batch({"x": column}, keys)):
        if isinstance(outcome, Rejected):
            rejected |= dict.fromkeys(outcome.keys.row.tolist(), outcome)
        else:
            kept |= dict(zip(outcome.keys.row.tolist(), outcome.arrays["x"], strict=True))
    assert sorted([*kept, *rejected]) == rows.tolist()
    return kept, rejected


@pytest.mark.parametrize("as_column", [np.asarray, list])
@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (sm.Slice("x", "..., :3"), lambda x: x[..., :3]),
        (sm.Slice("x", "[-1, ::2]"), lambda x: x[-1, ::2]),
        (sm.Slice("x", "0, 1, 2"), lambda x: x[0, 1, 2]),
        (sm.Transpose("x", (2, 0, 1)), lambda x: x.transpose(2, 0, 1)),
        (sm.Transpose("x", (-1, 0, 1)), lambda x: x.transpose(2, 0, 1)),
        (sm.Reshape("x", (-1, 2)), lambda x: x.reshape(-1, 2)),
        (sm.Cast("x", "UInt8"), lambda x: x.astype(np.uint8)),
        (sm.Cast("x", "H"), lambda x: x.astype(np.uint16)),
    ],
)
def test_array_ops_equal_numpy(step, expected, as_column):
    values = np.arange(48).reshape(2, 2, 3, 4)
    kept, _ = apply_steps(as_column(values), step)
    for row, sample in enumerate(values):
        np.testing.assert_array_equal(kept[row], expected(sample), strict=True)


@pytest.mark.parametrize(
    "step",
    [
        sm.Slice("x", "5"),
        sm.Transpose("x", (1, 0)),
        sm.Reshape("x", (2,)),
        sm.ExpectShape("x", ((4, 5),)),
        sm.ExpectDtype("x", "uint8"),
    ],
)
def test_inapplicable_step_makes_samples_invalid(step):
    kept, rejected = apply_steps(np.zeros((2, 3)), step)
    assert not kept
    assert rejected[0].invalid
    assert rejected[0].detail.startswith("'x' ")


NUMERIC_DTYPES = st.sampled_from(["?", "u1", "i1", "u4", "i4", "u8", "i8", "f2", "f4", "f8"])


@given(arrays.arrays(NUMERIC_DTYPES, 8), NUMERIC_DTYPES)
def test_cast_keeps_exactly_the_representable_values(values, target):
    dtype = np.dtype(target)
    kept, _ = apply_steps(values, sm.Cast("x", dtype))
    for row, value in enumerate(values.tolist()):
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                fits = not np.isfinite(float(value)) or np.isfinite(dtype.type(float(value)))
        else:
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            fits = low <= value <= high and value == int(value)
            assert not fits or kept[row].item() == value
        assert (row in kept) == fits


@pytest.mark.parametrize(
    ("value", "dtype"), [(2.0**63, "int64"), (-1, "uint64"), (65520.0, "float16"), (0.5, "uint8")]
)
def test_cast_rejects_boundary_values(value, dtype):
    _, rejected = apply_steps(np.array([[1, 1], [1, value]]), sm.Cast("x", dtype))
    assert list(rejected) == [1]
    assert rejected[1].values.tolist() == [value]


@pytest.mark.parametrize("size", [10, 5000])
def test_min_nonzero_threshold_is_inclusive(size):
    values = np.ones((2, size))
    values[0, : size // 5] = values[1, : size // 5 + 1] = 0
    kept, rejected = apply_steps(values, sm.MinNonzero("x", "80%"))
    assert list(kept) == [0]
    assert not rejected[1].invalid
    assert rejected[1].values[0] == (size * 0.8 - 1) / size


def test_filters_on_range_and_finiteness():
    values = np.array([[0, 1], [0, 1.5], [np.nan, 0], [-np.inf, 0]])
    assert list(apply_steps(values, sm.InRange("x", (0, 1)))[0]) == [0]
    assert list(apply_steps(values, sm.InRange("x", (None, 1)))[0]) == [0, 3]
    assert list(apply_steps(values, sm.Finite("x"))[0]) == [0, 1]
    assert apply_steps(values, sm.ExpectFinite("x"))[1][2].invalid


def test_numeric_filter_makes_text_invalid():
    _, rejected = apply_steps(np.array([b"a"], object), sm.MinNonzero("x", 0.5))
    assert rejected[0].invalid


def test_functions_work_on_copies_and_may_reuse_their_buffer():
    values, buffer = np.arange(4).reshape(2, 2), np.zeros(2)

    def double_values(sample):
        sample["x"] *= 2
        buffer[:] = sample["x"]
        return {"x": buffer}

    kept, _ = apply_steps(values, sm.Map(double_values))
    assert [result.tolist() for result in kept.values()] == [[0, 2], [4, 6]]
    assert values.tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize("step_class", [sm.Map, sm.MapBatch, sm.Filter])
def test_function_rejects_sample_by_raising_invalid(step_class):
    def reject_five(sample):
        if np.any(sample["x"] == 5):
            raise sm.Invalid("five", "it is five")
        return sample

    _, rejected = apply_steps(np.arange(9), step_class(reject_five))
    assert {row: result.reason for row, result in rejected.items()} == {5: "five"}


def test_function_error_names_sample_and_line():
    with pytest.raises(
        sm.ShardmillError, match=r"a.h5\[0\]: <lambda> \(.*test_steps.py, line \d+\).*KeyError"
    ):
        apply_steps(np.arange(2), sm.Map(lambda sample: sample["y"]))
    with pytest.raises(sm.ShardmillError, match="must give a dict of features, and gave NoneType"):
        apply_steps(np.arange(2), sm.Map(lambda sample: None))
    with pytest.raises(sm.ShardmillError, match="a value for each of 2 samples"):
        apply_steps(np.arange(2), sm.MapBatch(lambda batch: {"x": batch["x"][:1]}))


def test_text_from_a_function_keeps_every_byte():
    kept, _ = apply_steps(np.arange(2), sm.Map(lambda sample: {"x": ["é", b"a\0"]}))
    assert kept[0].tolist() == ["é".encode(), b"a\0"]


def test_scan_reads_only_filter_inputs():
    steps = [sm.Cast("big", "float32"), sm.Rename("a", "b"), sm.Finite("b"), sm.Drop("b")]
    assert get_required_names(steps, []) == {"a"}


def test_batch_requires_one_value_per_key():
    with pytest.raises(ValueError, match="'x' has 2 values for 1 samples"):
        Batch(
            {"x": np.zeros(2)},
            Keys.from_location(SourceLocation(InputFile("a.h5", FileInfo("/a.h5", 1)))),
        )
