"""One number has one meaning in a feature: across files, appends, `statistics` and `reshard`."""

import cftime
import h5py
import numpy as np
import pytest
import xarray
from PIL import Image

import shardmill
from tests.reference import convert, read_column, read_rejections, run_command

pytestmark = pytest.mark.slow


def write_array(path, values, dtype=None, **attributes):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, dtype=dtype).attrs.update(attributes)


def write_classes(directory, *class_names):
    for index, class_name in enumerate(class_names):
        (directory / class_name).mkdir(parents=True)
        Image.new("L", (2, 2), index).save(directory / class_name / "1.png")
    return directory / "*/*.png"


def read_dates(output, name):
    origin = shardmill.open(output).manifest.recipe["features"][name]
    dates = cftime.num2date(
        read_column(output, name), origin["units"], origin.get("calendar", "standard")
    )
    return np.array([date.isoformat() for date in dates.ravel()], "M8[s]").reshape(dates.shape)


def read_labels(output):
    return {
        sample["class_name"].decode(): int(sample["label"]) for sample in shardmill.open(output)
    }


@pytest.mark.parametrize("file_count", [3, 70])
def test_files_from_xarray_get_one_time_unit(tmp_path, file_count):
    generator = np.random.default_rng(file_count)
    starts = np.datetime64("2000-01-01", "s") + generator.integers(0, 10**6, file_count) * 3600
    times = starts[:, None] + generator.choice([60, 3600, 86400], (file_count, 1)) * np.arange(2)
    for index, own_times in enumerate(times):
        dataset = xarray.Dataset({"y": ("time", [1.0, 2.0])}, {"time": own_times})
        dataset.to_netcdf(tmp_path / f"{index}.nc")
    convert(tmp_path / "out", tmp_path / "*.nc", sample="row")

    np.testing.assert_array_equal(read_dates(tmp_path / "out", "time"), times.ravel())
    assert run_command("verify", tmp_path / "out", "--all").returncode == 0


def test_time_bounds_follow_their_coordinate(tmp_path):
    bounds = np.array([["2000-01-01", "2000-01-02"], ["2001-01-01", "2001-01-02"]], "M8[s]")
    for index, pair in enumerate(bounds):
        dataset = xarray.Dataset({"bnds": (("time", "nv"), [pair])}, {"time": pair[:1]})
        dataset.time.attrs["bounds"] = "bnds"
        dataset.time.encoding["units"] = f"days since {pair[0]}"
        dataset.to_netcdf(tmp_path / f"{index}.nc")
    convert(tmp_path / "out", tmp_path / "*.nc", sample="row")
    np.testing.assert_array_equal(read_dates(tmp_path / "out", "bnds"), bounds)


@pytest.mark.parametrize("kind", ["M8", "m8"])
def test_numpy_times_of_any_unit_are_equal(tmp_path, kind):
    values = np.array([86400 * 365, "NaT"], f"{kind}[s]")
    for unit in ["ns", "us", "D", "10s", *(["Y"] if kind == "M8" else [])]:
        np.save(tmp_path / f"{unit}.npy", values.astype(f"{kind}[{unit}]"))
    convert(tmp_path / "out", tmp_path / "*.npy", sample="file")

    expected = values.astype(f"{kind}[ns]").view(np.int64)
    assert (read_column(tmp_path / "out", "data") == expected).all()


def test_append_converts_times_or_rejects_them(tmp_path):
    keys = {"sample": "row", "append": True, "max_invalid": 9}
    write_array(tmp_path / "0.h5", np.int32([0, 1]), units="days since 2000-01-01")
    convert(tmp_path / "out", tmp_path / "*.h5", **keys)
    write_array(tmp_path / "1.h5", np.int32([24, 25]), units="hours since 2001-01-01T01:00+01:00")
    write_array(tmp_path / "2.h5", np.int32([0]), units="days since 2000-01-01", calendar="360_day")
    write_array(tmp_path / "3.h5", np.int32([0]))
    convert(tmp_path / "out", tmp_path / "*.h5", **keys)

    np.testing.assert_array_equal(
        read_column(tmp_path / "out", "x"), np.int32([0, 1, 367]), strict=True
    )
    rejected = {line["source"]: line["reason"] for line in read_rejections(tmp_path / "out")}
    assert rejected == dict.fromkeys(["1.h5[1]", "2.h5[0]", "3.h5[0]"], "wrong units")


def test_recipe_chooses_the_time_unit(tmp_path):
    write_array(tmp_path / "a.h5", np.float32([1.5]), units="days since 1970-01-02")
    features = {"x": {"path": "x", "units": "seconds since 1970-01-01"}}
    convert(tmp_path / "out", tmp_path / "a.h5", sample="row", features=features)
    assert read_column(tmp_path / "out", "x").tolist() == [2.5 * 86400]


def test_other_units_that_differ_are_invalid_unless_set(tmp_path):
    for index, units in enumerate(["K", "Kelvin", "K"]):
        write_array(tmp_path / f"{index}.h5", [float(index)], units=units)
    with pytest.raises(shardmill.ShardmillError, match=r"1.h5.*'Kelvin'.*'K'.*`units`"):
        convert(tmp_path / "out", tmp_path / "*.h5", sample="row")
    features = {"x": {"path": "x", "units": "K"}}
    convert(tmp_path / "out", tmp_path / "*.h5", sample="row", features=features)
    assert read_column(tmp_path / "out", "x").tolist() == [0, 1, 2]


def test_units_that_differ_between_groups_are_invalid(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for index in range(200):
            file[f"g{index}/x"] = [1.0, 2.0]
            file[f"g{index}/x"].attrs["units"] = "mm" if index == 77 else "m"
    convert(tmp_path / "out", tmp_path / "a.h5", sample="group", max_invalid=1)
    assert [line["path"] for line in read_rejections(tmp_path / "out")] == ["g77"]


@pytest.mark.parametrize("as_flags", [False, True])
def test_code_tables_are_translated_by_name(tmp_path, as_flags):
    for index, names in enumerate([["cat", "dog"], ["dog", "fox", "cat"]]):
        codes = np.arange(len(names), dtype="i1")
        if as_flags:
            write_array(
                tmp_path / f"{index}.h5", codes, flag_values=codes, flag_meanings=" ".join(names)
            )
        else:
            dtype = h5py.enum_dtype(dict(zip(names, codes, strict=True)), "i1")
            write_array(tmp_path / f"{index}.h5", codes, dtype)
    manifest = convert(tmp_path / "out", tmp_path / "*.h5", sample="row")

    names = {code: name for name, code in manifest.recipe["features"]["x"]["codes"].items()}
    actual = [names[code] for code in read_column(tmp_path / "out", "x")]
    assert actual == ["cat", "dog", "dog", "fox", "cat"]


def test_statistics_bring_their_time_unit(tmp_path):
    write_array(tmp_path / "a.h5", [0, 2], units="days since 2000-01-01")
    write_array(tmp_path / "b.h5", [0], units="days since 2000-01-03")
    keys = {"sample": "row", "normalize": "t", "steps": [{"rename": {"x": "t"}}]}
    convert(tmp_path / "train", tmp_path / "a.h5", **keys)
    convert(tmp_path / "test", tmp_path / "b.h5", statistics=tmp_path / "train", **keys)
    assert read_column(tmp_path / "test", "t").tolist() == [1]


@pytest.mark.parametrize("class_names", [["cat", "dog"], ["dog"]])
def test_statistics_bring_their_classes(tmp_path, class_names):
    keys = {"decode": True, "normalize": "image"}
    convert(tmp_path / "a", write_classes(tmp_path / "train", "bird", "cat", "dog"), **keys)
    images = write_classes(tmp_path / "test", *class_names)
    convert(tmp_path / "b", images, statistics=tmp_path / "a", **keys)

    expected = {name: ["bird", "cat", "dog"].index(name) for name in class_names}
    assert read_labels(tmp_path / "b") == expected


def test_reshard_rejects_other_classes_and_keeps_equal_ones(tmp_path):
    for name, class_names in {"a": "bc", "b": "bcd", "c": "cd"}.items():
        convert(tmp_path / name, write_classes(tmp_path / f"images_{name}", *class_names))
    merged = run_command("reshard", "--input", "a", "b", "--output", "merged", cwd=tmp_path)
    refused = run_command("reshard", "--input", "merged", "c", "--output", "all", cwd=tmp_path)

    assert merged.returncode == 0, merged.stderr
    assert read_labels(tmp_path / "merged") == {"b": 0, "c": 1, "d": 2}
    assert refused.returncode == 1
    assert "'label' has classes ['c', 'd']" in refused.stderr


def make_label_features(*class_names):
    label = {"part": "folder", "read_as": "label", "classes": class_names}
    return {"image": "image", "label": label, "class_name": {"part": "folder"}}


@pytest.mark.parametrize("first_features", [None, make_label_features("cat", "dog")])
def test_append_takes_classes_that_are_added_at_the_end(tmp_path, first_features):
    images, output = write_classes(tmp_path / "images", "cat", "dog"), tmp_path / "out"
    convert(output, images, features=first_features, append=True)
    write_classes(tmp_path / "images", "ant")
    manifest = convert(output, images, features=first_features, append=True, max_invalid=1)
    assert manifest.invalid == {"unknown class": 1}
    with pytest.raises(shardmill.ShardmillError, match="other settings"):
        convert(output, images, features=make_label_features("ant", "cat", "dog"), append=True)
    manifest = convert(
        output, images, features=make_label_features("cat", "dog", "ant"), append=True
    )

    assert read_labels(output) == {"cat": 0, "dog": 1, "ant": 2}
    assert (manifest.found, manifest.invalid) == (3, {})
    assert run_command("verify", output, "--all").returncode == 0


def test_a_unit_that_does_not_convert_is_invalid_among_converted_ones(tmp_path):
    for index, units in enumerate(["days", "hours", "years"]):
        write_array(tmp_path / f"{index}.h5", [1], units=units)
    write_array(tmp_path / "3.h5", [1])
    manifest = convert(tmp_path / "out", tmp_path / "*.h5", sample="row", max_invalid=2)

    assert read_column(tmp_path / "out", "x").tolist() == [24, 1]
    assert manifest.invalid == {"wrong units": 2}


def test_append_takes_a_recipe_that_declares_units_equal(tmp_path):
    write_array(tmp_path / "0.h5", [0.0], units="K")
    keys = {"sample": "row", "append": True}
    convert(tmp_path / "out", tmp_path / "*.h5", **keys)
    write_array(tmp_path / "1.h5", [1.0], units="kelvin")
    convert(tmp_path / "out", tmp_path / "*.h5", max_invalid=1, **keys)
    convert(
        tmp_path / "out", tmp_path / "*.h5", features={"x": {"path": "x", "units": "K"}}, **keys
    )
    assert read_column(tmp_path / "out", "x").tolist() == [0, 1]


def test_enum_attributes_and_categoricals_are_translated_by_name(tmp_path):
    for index, names in enumerate([["B", "T"], ["T", "B"]]):
        with h5py.File(tmp_path / f"{index}.h5", "w") as file:
            file["cell/codes"], file["cell/categories"] = [0], names
            file["cell"].attrs["encoding-type"] = "categorical"
            file.attrs.create("kind", 0, dtype=h5py.enum_dtype({n: names.index(n) for n in names}))
    convert(tmp_path / "out", tmp_path / "*.h5", sample="row", features="cell/codes", attrs="kind")

    assert read_column(tmp_path / "out", "cell/codes").tolist() == [0, 1]
    assert read_column(tmp_path / "out", "kind").tolist() == [0, 1]
