"""The HDF5 inputs of the tuned script and of the libraries, as tasks that each yield batches."""

import functools
import glob
import math
import os
from pathlib import Path

import h5py
import numpy as np
from isal import isal_zlib

BATCH_BYTES = 2 << 20
SCENES_PER_TASK = 8
SAMPLES_PER_TASK = 2500


def list_tasks(kind, pattern):
    """`pattern` is a glob, or for `scenes` the directory with `all/` and `mean.hdf5`."""
    if kind == "scenes":
        paths = sorted(glob.glob(f"{pattern}/all/*/voxelgrid/output_*[0-9].hdf5"))
        return [(kind, part) for part in _split(paths, SCENES_PER_TASK)]
    paths = sorted(glob.glob(pattern))
    if kind == "rows":
        return [(kind, path) for path in paths]
    if kind == "files":
        return [(kind, part) for part in _split(paths, SAMPLES_PER_TASK)]
    with h5py.File(paths[0]) as file:
        return [(kind, (paths[0], part)) for part in _split(list(file), SAMPLES_PER_TASK)]


def read_batches(task):
    kind, argument = task
    return _READERS[kind](argument)


def _split(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def _read_rows(path):
    with h5py.File(path, locking=False) as file:
        arrays = {name: _read_dataset(dataset) for name, dataset in file.items()}
    row_count = len(next(iter(arrays.values())))
    step = max(BATCH_BYTES * row_count // sum(array.nbytes for array in arrays.values()), 1)
    for start in range(0, row_count, step):
        yield {name: array[start : start + step] for name, array in arrays.items()}


def _read_files(paths):
    samples = []
    for path in paths:
        file = h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY)
        samples.append(_read_members(file))
    yield _stack_samples(samples)


def _read_groups(task):
    path, names = task
    with h5py.File(path, locking=False) as file:
        yield _stack_samples([_read_members(h5py.h5g.open(file.id, n.encode())) for n in names])


def _read_members(group):
    """Uses h5py's low-level interface, since its `Dataset` costs more than a small read."""
    arrays = {}
    for name in group:
        dataset = h5py.h5d.open(group, name)
        arrays[name.decode()] = array = np.empty(dataset.shape, dataset.dtype)
        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
    return arrays


def _stack_samples(samples):
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def _read_scenes(paths):
    for voxels in map(Path, paths):
        render = voxels.parents[1] / "blenderproc" / voxels.name.removeprefix("output_")
        color = _load_array(render, "colors")
        if np.count_nonzero(color) < 0.8 * color.size:
            continue
        normal = _load_array(render, "normals", channels_first=True)
        normal -= _load_mean(voxels.parents[3] / "mean.hdf5")
        scene = {
            "color": color,
            "lossmap": _load_array(voxels.with_stem(f"{voxels.stem}_loss_avg"), "lossmap", "f4"),
            "normal": normal.astype("f4"),
            "voxel": _load_array(voxels, "encoded_voxelgrid", "f4", channels_first=True),
        }
        yield {name: array[None] for name, array in scene.items()}


@functools.cache
def _load_mean(path):
    return np.ascontiguousarray(_load_array(path, "normal", channels_first=True))


def _load_array(path, name, dtype=None, channels_first=False):
    with h5py.File(path, locking=False) as file:
        array = _read_dataset(file[name], dtype, channels_first)
    return np.moveaxis(array, -1, 0) if channels_first else array


def _read_dataset(dataset, dtype=None, channels_first=False):
    """Inflates gzip chunks with ISA-L. `channels_first` orders the memory, not the axes."""
    shape, chunk_shape, stored_dtype = dataset.shape, dataset.chunks, dataset.dtype
    if dataset.compression != "gzip" or dataset.shuffle:
        return np.asarray(dataset[()], dtype)
    array = np.empty(shape, dtype or stored_dtype)
    if channels_first:
        array = np.moveaxis(array.reshape(shape[-1], *shape[:-1]), 0, -1)
    chunks, chunk_bytes = [], math.prod(chunk_shape) * stored_dtype.itemsize
    dataset.id.chunk_iter(chunks.append)
    descriptor = dataset.file.id.get_vfd_handle()
    for corner, _, offset, size in chunks:
        content = isal_zlib.decompress(os.pread(descriptor, size, offset), bufsize=chunk_bytes)
        target = array[tuple(map(slice, corner, map(int.__add__, corner, chunk_shape)))]
        values = np.ndarray(chunk_shape, stored_dtype, content)
        is_whole = target.shape == chunk_shape
        target[...] = values if is_whole else values[tuple(map(slice, target.shape))]
    return array


_READERS = {
    "scenes": _read_scenes,
    "rows": _read_rows,
    "files": _read_files,
    "groups": _read_groups,
}
