"""Writes the fixtures with release 0.1.0. Existing fixtures are never replaced.

Run it with the Python of an environment that has that release, tf.Transform and netCDF4:

    RELEASE_VENV/bin/python tests/compatibility/generate_fixtures.py

A writer takes a directory and the index of a batch of files. Batches 0 and 1 are converted, and
batch 2 is kept for `--append`.
"""

import io
import json
import shlex
import shutil
import struct
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import google_crc32c
import h5py
import netCDF4
import numpy as np
from PIL import Image
from restoring import (
    FIXTURES_DIRECTORY,
    reserve_directory,
    reset_modification_times,
    serialize_samples,
)
from tensorflow.core.example.example_pb2 import Example


def write_hdf5(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def write_tfrecord(path, records):
    def compute_checksum(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for record in records:
            length = struct.pack("<Q", len(record))
            file.write(length + compute_checksum(length) + record + compute_checksum(record))


def generate_floats(seed, *shape):
    return np.random.default_rng(seed).normal(5, 2, shape).astype(np.float32)


def generate_pixels(seed, *shape):
    return np.random.default_rng(seed).integers(1, 256, shape, np.uint8)


def write_rows(directory, index):
    x = generate_floats(index, 8, 3).astype(np.float64)
    x[2, 1] = np.nan
    write_hdf5(directory / f"run{index}.h5", x=x, y=np.arange(8) + 100 * index)


def write_episodes(directory, index):
    arrays = {"observation": generate_floats(index, 6, 4), "action": generate_floats(9, 6, 2)}
    write_hdf5(directory / f"episode{index}.h5", **arrays)


def write_groups(directory, index):
    arrays = {f"demo_{n}/state": generate_floats(10 * index + n, 2 + n, 2) for n in range(3)}
    write_hdf5(directory / f"demos{index}.h5", **arrays)


def write_tiles(directory, index):
    np.save(directory / f"field{index}.npy", generate_floats(index, 4, 6))


def write_class_images(directory, index):
    write_image(directory / f"cat/{index}.png", generate_pixels(index, 4, 5, 3))
    write_image(directory / f"dog/{index}.png", generate_pixels(10 + index, 4, 5, 3))


def write_netcdf(directory, index):
    with netCDF4.Dataset(directory / f"day{index}.nc", "w") as file:
        file.createDimension("time", 3)
        file.createDimension("station", 2)
        time = file.createVariable("time", "f8", ["time"])
        time.units = "hours since 2000-01-01"
        time[:] = 24 * index + np.arange(3)
        packed = file.createVariable("temperature", "i2", ["time", "station"], fill_value=-999)
        packed.setncatts({"scale_factor": 0.25, "add_offset": 270.0, "units": "K"})
        packed[:] = np.ma.masked_array(270 + generate_floats(index, 3, 2), [[0, 0], [0, 1], [0, 0]])


def write_scenes(directory, index):
    house = directory / f"house{index}"
    colors, normals = generate_pixels(index, 4, 4, 3), generate_floats(index, 4, 4, 3)
    write_hdf5(house / "blenderproc/0.hdf5", colors=colors, normals=normals)
    voxels = generate_floats(10 + index, 2, 2, 2, 3)
    write_hdf5(house / "voxelgrid/output_0.hdf5", encoded_voxelgrid=voxels)
    loss = generate_floats(20 + index, 2, 2, 2)
    write_hdf5(house / "voxelgrid/output_0_loss_avg.hdf5", lossmap=loss)


def write_calorimeter(directory, index):
    truth = np.zeros((2, 1, 14), np.float32)
    truth[:, 0, :5] = [[1, 1 + index, 1, 2, 1], [1, 5, 3, 1, 2]]
    truth[0, 0, 5] = truth[1, 0, 10] = 1
    write_hdf5(directory / f"events{index}.h5", raw=generate_floats(index, 2, 2, 4, 7), truth=truth)


def write_pose(directory, index):
    path = directory / ("test" if index == 1 else "train") / f"batch{index}"
    path.parent.mkdir(exist_ok=True)
    labels, depths = generate_pixels(index, 2, 3, 4) % 19, generate_floats(index, 2, 3, 4)
    frames = b"".join(labels[n].tobytes() + depths[n].tobytes() for n in range(2))
    path.write_bytes(struct.pack("<iii", 2, 4, 3) + frames)


def write_gqn(directory, index):
    example = Example()
    for view in range(10):
        jpeg = io.BytesIO()
        Image.new("RGB", (64, 64), (20 * view + index,) * 3).save(jpeg, "JPEG", optimize=True)
        example.features.feature["frames"].bytes_list.value.append(jpeg.getvalue())
    example.features.feature["cameras"].float_list.value.extend(generate_floats(index, 50))
    path = directory / f"rooms_ring_camera/train/{index + 1:03d}-of-900.tfrecord"
    write_tfrecord(path, [example.SerializeToString()])


def write_pyramid(directory, index):
    if index < 2:
        records = [generate_pixels([index, n], 16).tobytes() for n in range(4)]
        write_tfrecord(directory / f"set-r{index + 2:02d}.tfrecords", records)


def write_records(directory, index):
    records = [f"record {n} of file {index}".encode() for n in range(3)]
    write_tfrecord(directory / f"part{index}.tfrecord", records)


def write_dataset(directory, index):
    if index == 0:
        source = directory.with_name("source")
        write_hdf5(source / "rows.h5", x=generate_floats(0, 6), y=np.arange(6, dtype=np.uint8))
        run_release("convert --input source/rows.h5 --output input --sample row", directory.parent)


def write_default_fill(directory, index):
    with netCDF4.Dataset(directory / f"day{index}.nc", "w") as file:
        file.createDimension("row", 4)
        file.createVariable("x", "f4", ["row"])[:3] = generate_floats(index, 3)


def write_int64_fill(directory, index):
    fill_value = np.int64(-9223372036854775806)
    with h5py.File(directory / f"counts{index}.h5", "w") as file:
        file["x"] = np.array([1 + index, 5, fill_value, 9], np.int64)
        file["x"].attrs["_FillValue"] = fill_value


def write_time_units(directory, index):
    with netCDF4.Dataset(directory / f"year{index}.nc", "w") as file:
        file.createDimension("time", 2)
        time = file.createVariable("time", "f8", ["time"])
        time.units = f"days since {2000 + index}-01-01"
        time[:] = [0, 1]


def write_datetimes(directory, index):
    dtype = "datetime64[us]" if index == 1 else "datetime64[ns]"
    np.save(directory / f"times{index}.npy", np.array(["2020-01-01", "2020-01-02"], dtype))


def write_rotated_images(directory, index):
    exif = Image.Exif()
    exif[0x0112] = 6
    write_image(directory / f"{index}.jpg", generate_pixels(index, 2, 4, 3), exif=exif)


def write_mixed_channels(directory, index):
    shape = [(2, 2, 3), (2, 2), (2, 2, 4)][index]
    write_image(directory / f"{index}.png", generate_pixels(index, *shape))
    write_image(directory / f"rgb{index}.png", generate_pixels(10 + index, 2, 2, 3))


def write_palette_masks(directory, index):
    write_image(directory / f"images/{index}.png", generate_pixels(index, 2, 3, 3))
    mask = Image.fromarray(generate_pixels(index, 2, 3) % 3)
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    (directory / "masks").mkdir(exist_ok=True)
    mask.save(directory / f"masks/{index}.png")


def write_split_directories(directory, index):
    for seed, split in enumerate(["train", "test"]):
        write_image(directory / f"{split}/{index}.png", generate_pixels([index, seed], 2, 2, 3))


def write_symlink_duplicate(directory, index):
    write_hdf5(directory / f"run{index}.h5", x=np.arange(4) + 10 * index)
    if index == 1:
        (directory / "latest.h5").symlink_to("run1.h5")


def write_short_virtual_source(directory, index):
    (directory / "parts").mkdir(exist_ok=True)
    with h5py.File(directory / f"parts/part{index}.h5", "w") as file:
        values = np.arange(1, 3 if index == 1 else 5) + 10 * index
        file.create_dataset("x", data=values, maxshape=(None,), chunks=(2,))
    layout = h5py.VirtualLayout((4,), "i8")
    layout[:] = h5py.VirtualSource(f"parts/part{index}.h5", "x", shape=(4,))[0:4]
    with h5py.File(directory / f"virtual{index}.h5", "w") as file:
        file.create_virtual_dataset("x", layout)


def write_concatenated_npy(directory, index):
    with (directory / f"log{index}.npy").open("wb") as file:
        for array_index in range(3):
            np.save(file, generate_floats([index, array_index], 2, 3))


def write_float_groups(directory, index):
    subjects = np.repeat(np.arange(4.0) + 4 * index, 2)
    write_hdf5(directory / f"visits{index}.h5", subject=subjects, x=generate_floats(index, 8))


CONFIG_FILES = {
    "rows.yaml": """\
sample: row
steps:
  - finite: x
  - cast: {x: float32}
  - rename: {y: label}
normalize:
  x: {axis: 0}
split: {train: 70%, test: 30%}
shuffle: 1
records_per_shard: 6
""",
    "recipe.py": """\
import shardmill


def has_even_label(sample):
    return sample["y"] % 2 == 0


def double_x(sample):
    return {"x": 2 * sample["x"], "y": sample["y"]}


steps = [shardmill.Filter(has_even_label), shardmill.Map(double_x)]
recipe = shardmill.Recipe(sample="row", steps=steps)
""",
    "calorimeter.json": json.dumps(
        {
            "data_handling": {
                "input_file_glob": "input/*.h5",
                "image_shape": [2, 4, 6],
                "classes": ["b", "other"],
                "grid_h": 2,
                "grid_w": 2,
            }
        }
    ),
    "pyramid.yaml": """\
DATASET:
  FFHQ_SOURCE: input/set-r%02d.tfrecords
  PATH: output/set-r%02d.tfrecords.%03d
  SIZE: 4
  PART_COUNT: 2
  MAX_RESOLUTION_LEVEL: 3
""",
    "preprocessing.py": """\
import tensorflow_transform as tft


def preprocessing_fn(inputs):
    return {"x": tft.scale_to_0_1(inputs["x"]), "y": inputs["y"]}
""",
    "masks.yaml": """\
input: input/images/*.png
sample: file
pattern: images/{name}.png
features:
  image: image
  mask: {file: "masks/{name}.png"}
decode: true
""",
}

PATHS = "--input input --output output"
CONVERT = f"convert {PATHS}"
ROWS = f"{CONVERT} --sample row"
SPLIT = "--split train=0.5,test=0.5"

FIXTURES = {
    "unchanged/rows": (write_rows, f"{CONVERT} --recipe rows.yaml"),
    "unchanged/inferred_rows": (write_episodes, f"{CONVERT} {SPLIT}"),
    "unchanged/groups": (write_groups, f"{CONVERT} --sample group --within /demo_*"),
    "unchanged/tiles": (write_tiles, f"{CONVERT} --sample tile --tile 2,3 --normalize data"),
    "unchanged/padded_raw_tiles": (write_tiles, f"{CONVERT} --sample tile --tile 3,4 --edge pad"),
    "unchanged/encoded_images": (write_class_images, CONVERT),
    "unchanged/decoded_images": (write_class_images, f"{CONVERT} --decode"),
    "unchanged/netcdf": (write_netcdf, f"{ROWS} --features time,temperature"),
    "unchanged/scenes": (write_scenes, f"scenes {PATHS}"),
    "unchanged/calorimeter": (
        write_calorimeter,
        "calorimeter --config_file calorimeter.json --output output",
    ),
    "unchanged/pose": (write_pose, f"pose {PATHS}"),
    "unchanged/gqn": (write_gqn, "gqn input rooms_ring_camera --output output"),
    "unchanged/pyramid": (write_pyramid, "pyramid --config-file pyramid.yaml"),
    "unchanged/reshard": (write_records, f"reshard {PATHS} --records_per_shard 4"),
    "unchanged/preprocess": (write_dataset, f"preprocess {PATHS} --module_file preprocessing.py"),
    # Later releases derive other values, or another fingerprint, from these inputs and settings.
    "changed/python_recipe": (write_rows, f"{CONVERT} --recipe recipe.py"),
    "changed/padded_tiles": (
        write_tiles,
        f"{CONVERT} --sample tile --tile 3,4 --edge pad --normalize data",
    ),
    "changed/overlapping_tiles": (
        write_tiles,
        f"{CONVERT} --sample tile --tile 3,4 --stride 1,2 --normalize data",
    ),
    "changed/netcdf_default_fill": (write_default_fill, f"{ROWS} --features x"),
    "changed/int64_fill_value": (write_int64_fill, f"{ROWS} --normalize x"),
    "changed/time_units": (write_time_units, ROWS),
    "changed/datetime_units": (write_datetimes, ROWS),
    "changed/exif_orientation": (write_rotated_images, f"{CONVERT} --decode"),
    "changed/mixed_channels": (write_mixed_channels, f"{CONVERT} --decode"),
    "changed/palette_mask": (write_palette_masks, "convert --recipe masks.yaml --output output"),
    "changed/split_directories": (write_split_directories, f"{CONVERT} --keep_splits train,test"),
    "changed/symlink_duplicate": (write_symlink_duplicate, f"{ROWS} {SPLIT}"),
    "changed/short_virtual_source": (
        write_short_virtual_source,
        "convert --input input/virtual*.h5 --output output --sample row",
    ),
    "changed/concatenated_npy": (write_concatenated_npy, ROWS),
    "changed/float_group_by": (write_float_groups, f"{ROWS} {SPLIT} --group_by subject"),
}


def run_release(command, directory):
    executable = Path(sys.executable).with_name("shardmill")
    arguments = [executable, *shlex.split(command), "--workers", "1"]
    process = subprocess.run(arguments, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"'shardmill {command}' failed in {directory}:\n{process.stderr}")


def write_inputs(name, directory):
    write_batch, command = FIXTURES[name]
    for index, subdirectory in enumerate(["input", "input", "new_input"]):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        write_batch(directory / subdirectory, index)
    arguments = shlex.split(command)
    for filename in CONFIG_FILES.keys() & arguments:
        (directory / filename).write_text(CONFIG_FILES[filename])
    (directory / "command.json").write_text(json.dumps(arguments) + "\n")
    reset_modification_times(directory / "input")


def generate_fixture(name):
    with reserve_directory(name) as directory:
        write_inputs(name, directory)
        run_release(FIXTURES[name][1], directory)
        if name.startswith("changed/"):
            lines = ",\n".join(map(json.dumps, serialize_samples(directory / "output")))
            (directory / "values.json").write_text(f"[\n{lines}\n]\n")
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(directory, FIXTURES_DIRECTORY / name, symlinks=True, ignore=ignore)


if __name__ == "__main__":
    if version("shardmill") != "0.1.0":
        sys.exit(f"Expected shardmill 0.1.0, found {version('shardmill')}.")
    for fixture_name in FIXTURES:
        if not (FIXTURES_DIRECTORY / fixture_name).exists():
            generate_fixture(fixture_name)
