"""The tuned script for pose frames. Usage: tuned_pose.py DIRECTORY OUTPUT"""

import glob
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from tuned_shards import split_evenly, write_shards


def read_frames(task: tuple[str, Sequence[int]]) -> Iterator[dict[str, np.ndarray]]:
    path, frame_indices = task
    _, width, height = np.fromfile(path, "<i4", 3)
    frame = np.dtype([("label", "u1", (width * height,)), ("depth", "<f4", (width * height,))])
    frames = np.memmap(path, frame, "r", offset=12)
    for index in frame_indices:
        depth, label = frames["depth"][index], frames["label"][index]
        yield {"depth": depth.astype(np.float16)[None], "label": label[None]}


if __name__ == "__main__":
    directory, output = sys.argv[1:]
    tasks = [
        (path, frame_indices)
        for path in sorted(glob.glob(f"{directory}/*"))
        for frame_indices in split_evenly(range(np.fromfile(path, "<i4", 1)[0]), 4)
    ]
    write_shards(read_frames, tasks, output)
