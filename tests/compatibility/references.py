"""Computes the samples of each fixture from its inputs, without shardmill's readers.

A reference takes the input directory and yields `(source, sample)` pairs, before normalisation.
"""

import gzip
import io
import json
import pickle
import struct

import h5py
import netCDF4
import numpy as np
from PIL import Image

import shardmill
from tests.beam_pipelines.reference import Example, payloads_of
from tests.compatibility.restoring import list_splits


def read_hdf5(path):
    with h5py.File(path) as file:
        return {name: array[()] for name, array in file.items()}


def iterate_rows(filename, arrays):
    for index, values in enumerate(zip(*arrays.values(), strict=True)):
        yield f"{filename}[{index}]", dict(zip(arrays, values, strict=True))


def read_hdf5_rows(directory):
    for path in directory.glob("*.h5"):
        yield from iterate_rows(path.name, read_hdf5(path))


def read_finite_rows(directory):
    for source, row in read_hdf5_rows(directory):
        if np.isfinite(row["x"]).all():
            yield source, {"x": row["x"].astype(np.float32), "label": row["y"]}


def read_doubled_rows(directory):
    for source, row in read_hdf5_rows(directory):
        if row["y"] % 2 == 0:
            yield source, {"x": 2 * row["x"], "y": row["y"]}


def read_groups(directory):
    for path in directory.iterdir():
        with h5py.File(path) as file:
            for name, group in file.items():
                yield f"{path.name}:{name}", {"state": group["state"][()]}


def read_tiles(directory):
    for path in directory.iterdir():
        tiles = np.load(path).reshape(2, 2, 2, 3).swapaxes(1, 2).reshape(4, 2, 3)
        yield from iterate_rows(path.name, {"data": tiles})


def read_padded_tiles(directory):
    for path in directory.iterdir():
        tiles = np.pad(np.load(path), (0, 2)).reshape(2, 3, 2, 4).swapaxes(1, 2).reshape(4, 3, 4)
        yield from iterate_rows(path.name, {"data": tiles})


def read_encoded_images(directory):
    for label, class_name in enumerate(["cat", "dog"]):
        for path in (directory / class_name).iterdir():
            sample = {"label": np.int64(label), "class_name": class_name.encode()}
            yield f"{class_name}/{path.name}", sample | {"image": path.read_bytes()}


def read_decoded_images(directory):
    for source, sample in read_encoded_images(directory):
        yield source, sample | {"image": np.asarray(Image.open(io.BytesIO(sample["image"])))}


def read_netcdf(directory):
    for path in directory.iterdir():
        with netCDF4.Dataset(path) as file:
            arrays = {name: array[:].filled(np.nan) for name, array in file.variables.items()}
        yield from iterate_rows(path.name, arrays)


def read_scenes(directory):
    for house in directory.iterdir():
        arrays = {}
        for path in house.rglob("*.hdf5"):
            arrays |= read_hdf5(path)
        sample = {
            "color": arrays["colors"].astype(np.float32),
            "normal": arrays["normals"].transpose(2, 0, 1),
            "voxel": arrays["encoded_voxelgrid"].transpose(3, 0, 1, 2),
            "lossmap": arrays["lossmap"],
        }
        yield f"{house.name}/voxelgrid/output_0.hdf5", sample


def read_calorimeter(directory):
    for source, row in read_hdf5_rows(directory):
        (truth,) = row["truth"]
        x, y, width, height = truth[1:5] / [3, 2, 3, 2]
        label = np.zeros((2, 2, 7), np.float32)
        label[int(y), int(x)] = x, y, width, height, 1, truth[5:10].sum(), truth[10:12].sum()
        yield source, {"image": row["raw"][..., :-1], "label": label}


def read_pose(directory):
    for path in directory.glob("*/*"):
        _, width, height = struct.unpack_from("<iii", path.read_bytes())
        dtype = [("label", "u1", (height, width)), ("depth", "<f4", (height, width))]
        frames = np.fromfile(path, dtype, offset=12)
        arrays = {"label": frames["label"], "depth": frames["depth"].astype(np.float16)}
        yield from iterate_rows(path.relative_to(directory), arrays)


def read_gqn(directory):
    for path in directory.rglob("*.tfrecord"):
        for index, record in enumerate(payloads_of(path)):
            features = Example.FromString(record).features.feature
            frames = [Image.open(io.BytesIO(jpeg)) for jpeg in features["frames"].bytes_list.value]
            cameras = np.array(features["cameras"].float_list.value, np.float32).reshape(-1, 5)
            yield f"{path.stem}[{index}]", {"frames": np.stack(frames), "cameras": cameras}


def read_records(directory):
    for path in directory.iterdir():
        yield from iterate_rows(path.name, {"record": payloads_of(path)})


def read_preprocessed(directory):
    arrays = read_hdf5(directory.with_name("source") / "rows.h5")
    arrays["x"] = (arrays["x"] - arrays["x"].min()) / np.ptp(arrays["x"])
    yield from iterate_rows("train-00000.tfrecord.gz", arrays)


REFERENCES = {
    "rows": read_finite_rows,
    "inferred_rows": read_hdf5_rows,
    "groups": read_groups,
    "tiles": read_tiles,
    "padded_raw_tiles": read_padded_tiles,
    "encoded_images": read_encoded_images,
    "decoded_images": read_decoded_images,
    "netcdf": read_netcdf,
    "scenes": read_scenes,
    "calorimeter": read_calorimeter,
    "pose": read_pose,
    "gqn": read_gqn,
    "pyramid": read_records,
    "reshard": read_records,
    "preprocess": read_preprocessed,
    "python_recipe": read_doubled_rows,
}

NORMALIZERS = {  # The feature, and its value given the stacked values of the first training split.
    "rows": ("x", lambda value, train: (value - train.mean(0)) / train.std(0)),
    "tiles": ("data", lambda value, train: (value - train.mean()) / train.std()),
    "scenes": ("normal", lambda value, train: value - train.mean(0)),
}


def read_stored_samples(output_directory):
    """Yields `(split, source, sample)` for each record of a dataset."""
    manifest = json.loads((output_directory / "manifest.json").read_text())
    if manifest["file_format"] == "torch":
        for shard in manifest["shards"]:
            with gzip.open(output_directory / shard["name"]) as file:
                scenes = [pickle.load(file) for _ in range(4)][-1]  # After torch's three headers.
            for index, (frames, cameras) in enumerate(scenes):
                source = f"{shard['name'].removesuffix('.pt.gz')}[{index}]"
                yield shard["split"], source, {"frames": frames, "cameras": cameras}
        return
    for split in list_splits(output_directory):
        dataset = shardmill.open(output_directory, split)
        for index, sample in enumerate(dataset):
            np.testing.assert_equal(dataset[index], sample)
            yield split, str(dataset.source(index)), sample


def assert_matches_inputs(directory, appended_sources=frozenset()):
    """Asserts that the dataset of the fixture in `directory` holds each expected sample once.

    Samples in `appended_sources` do not count towards normalisation statistics.
    """
    expected = dict(REFERENCES[directory.name](directory / "input"))
    stored = list(read_stored_samples(directory / "output"))
    assert sorted(source for _, source, _ in stored) == sorted(expected)

    if directory.name in NORMALIZERS:
        feature, normalize = NORMALIZERS[directory.name]
        sources = {source for split, source, _ in stored if split == "train"} - appended_sources
        train = np.array([expected[source][feature] for source in sources], np.float64)
        for sample in expected.values():
            sample[feature] = normalize(sample[feature], train).astype(np.float32)

    for _, source, sample in stored:
        assert sample.keys() == expected[source].keys()
        for name, value in expected[source].items():
            if isinstance(value, bytes):
                assert sample[name] == value
            else:
                np.testing.assert_allclose(sample[name], value, 1e-6, 1e-6, strict=True)
