"""Layouts that are inferred, and layouts that are ambiguous."""

import numpy as np
import pytest

from shardmill.core.errors import UsageError
from shardmill.sources.layout_inference.ambiguity import AmbiguousLayoutError
from tests.sources.harness import load_samples, partition_inputs, write_hdf5

IMAGES, LABELS = np.zeros((50, 8, 8, 3), "u1"), np.arange(50)


def test_rows_are_inferred_despite_auxiliary_arrays(tmp_path):
    contents = {
        "x": IMAGES,
        "y": LABELS,
        "classes": ["a", "b"],
        "mean": [0.0] * 3,
        "std": [1.0] * 3,
    }
    result = load_samples(write_hdf5(tmp_path / "a.h5", contents))
    assert result.column("y") == list(LABELS)
    assert [note.split("'")[1] for note in result.notes] == ["classes", "mean", "std"]


@pytest.mark.parametrize("layout", [{}, {"sample": "group"}, {"within": "/*"}, {"features": "x,y"}])
def test_numbered_groups_are_sorted_naturally(tmp_path, layout):
    contents = {f"{n}/x": IMAGES[0] for n in (10, 2, 1)} | {f"{n}/y": n for n in (10, 2, 1)}
    result = load_samples(
        write_hdf5(tmp_path / "a.h5", contents | {"metadata/notes": np.zeros(9999)}), **layout
    )
    assert result.column("y") == [1, 2, 10]
    assert [note.split("'")[1] for note in result.notes] == ["metadata"]


def test_within_glob_covers_different_parent_names(tmp_path):
    paths = [
        write_hdf5(tmp_path / f"{parent}.h5", {f"{parent}/t{n}/x": n for n in range(2)})
        for parent in "ab"
    ]
    assert load_samples(paths).column("x") == [0, 1, 0, 1]


def test_files_are_samples_if_arrays_share_no_length(tmp_path):
    paths = [write_hdf5(tmp_path / f"{n}.h5", {"image": IMAGES[0], "label": n}) for n in range(3)]
    assert load_samples(paths).column("label") == [0, 1, 2]


@pytest.mark.parametrize(
    ("contents", "likeliest"),
    [
        ({f"t{n}": np.zeros((6000, 3)) for n in range(50)}, {"sample": "dataset"}),
        ({f"{c}": np.zeros(600) for c in "abcd"} | {"a@label": 1}, {"sample": "dataset"}),
        ({"x": IMAGES}, {"sample": "row"}),
        ({"color": IMAGES[0], "depth": IMAGES[0, ..., 0]}, {"sample": "row"}),
        (
            {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES[:2], "y_test": LABELS[:2]},
            {"keep_splits": "train,test"},
        ),
        (
            {f"demo_{n}/{k}": v for n in range(3) for k, v in {"x": IMAGES, "y": LABELS}.items()},
            {"sample": "group", "within": "/demo_[0-9]*"},
        ),
        (
            {
                f"{s}/{k}": v
                for s in ("test", "train")
                for k, v in {"x": IMAGES, "y": LABELS}.items()
            },
            {"sample": "row", "within": "/*"},
        ),
    ],
)
def test_ambiguous_layout_lists_valid_choices(tmp_path, contents, likeliest):
    path = write_hdf5(tmp_path / "a.h5", contents)
    with pytest.raises(AmbiguousLayoutError, match=r"(?s)^a\.h5: .*--sample") as caught:
        load_samples(path)
    assert caught.value.choices[0][0] == likeliest
    for settings, _ in caught.value.choices:
        assert (
            settings.keys() & {"tile", "keep_splits"}
            or partition_inputs(path, **settings).partitions
        )


def test_row_count_mismatch_is_ambiguous(tmp_path):
    with pytest.raises(AmbiguousLayoutError, match="cannot all be cut into the same rows"):
        load_samples(write_hdf5(tmp_path / "a.h5", {"x": IMAGES, "y": LABELS[1:]}), sample="row")


def test_outlier_and_corrupt_files_do_not_change_layout(tmp_path):
    paths = [write_hdf5(tmp_path / f"{n}.h5", {"x": IMAGES, "y": LABELS}) for n in range(6)]
    paths[0].write_bytes(b"junk")
    write_hdf5(paths[1], {"x": IMAGES})
    write_hdf5(paths[5], {"x": IMAGES, "y": LABELS, "z": LABELS})
    result = load_samples(paths)
    assert len(result.samples) == 200
    assert result.reasons() == {"0.h5": "unreadable file", "1.h5": "missing key"}
    assert result.notes == {"left out 'z'": 1}


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"features": "imagse"}, "Did you mean 'images'"),
        ({"attrs": "sight"}, "attributes of '/': site"),
        ({"within": "/demo_*"}, "nothing matches .* holds: /images, /labels"),
        ({"sample": "group"}, "--within"),
        ({"tile": "1,1,1,1,1"}, "has the axes"),
    ],
)
def test_invalid_layout_key_raises_usage_error(tmp_path, layout, message):
    with pytest.raises(UsageError, match=message):
        load_samples(
            write_hdf5(tmp_path / "a.h5", {"images": IMAGES, "labels": LABELS, "@site": 1}),
            **layout,
        )
