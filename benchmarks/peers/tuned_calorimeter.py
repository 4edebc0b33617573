"""The tuned script for calorimeter events. Usage: tuned_calorimeter.py CONFIG OUTPUT"""

import glob
import json
import sys
from collections.abc import Iterator, Sequence

import h5py
import numpy as np
from tuned_shards import split_evenly, write_shards


def read_events(task: tuple[str, Sequence[slice]]) -> Iterator[dict[str, np.ndarray]]:
    path, row_slices = task
    with h5py.File(path) as file:
        for rows in row_slices:
            for event, truth in zip(file["raw"][rows], file["truth"][rows], strict=True):
                image = event[..., :-1]
                label = np.zeros((image.shape[1] // 32, image.shape[2] // 32, 7), np.float32)
                for row in truth.astype(np.float64):
                    if row[0] == 1:
                        x, y, width, height = row[1:5] / 32
                        classes = row[5:10].sum(), row[10:12].sum()
                        label[int(y), int(x)] = x, y, width, height, 1, *classes
                yield {"image": image[None], "label": label[None]}


if __name__ == "__main__":
    config, output = sys.argv[1:]
    with open(config) as config_file:
        paths = sorted(glob.glob(json.load(config_file)["data_handling"]["input_file_glob"]))
    tasks = []
    for path in paths:
        with h5py.File(path) as file:
            count, step = len(file["raw"]), (file["raw"].chunks or [1])[0]
        # Events that share chunks are read together, so that no chunk is inflated twice.
        row_slices = [slice(start, start + step) for start in range(0, count, step)]
        tasks += [(path, part) for part in split_evenly(row_slices, 4)]
    write_shards(read_events, tasks, output)
