"""Synthetic scenes in the layout that `shardmill scenes` reads, for the demo, tests and benchmarks.

Conversion speed depends on the compression ratio, so the data is neither zeros nor noise: each
scene is a box that contains faceted spheres, with one light source.
"""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager

import h5py
import numpy as np
from numpy.typing import NDArray

from shardmill import storage

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]

_SPHERE_COUNT = 7
_RADIAL_FACETS = 5


def write_scene(
    root: str | os.PathLike[str],
    house: str,
    camera: int,
    *,
    seed: int,
    side: int = 512,
    grid: int = 32,
    channels: int = 64,
    dark: bool = False,
) -> None:
    """Writes the three files of one scene. A `dark` one is half black, and so fails the filter."""
    rng = np.random.default_rng(seed)
    colors, normals = _render_view(rng, side)
    if dark:
        colors[:, side // 2 :] = 0
    distance = _compute_signed_distances(rng, grid)
    directory = storage.join_path(storage.make_absolute(root), house)

    with _create_hdf5_file(f"{directory}/blenderproc/{camera}.hdf5") as file:
        for name, image, tiles in (("colors", colors, 4), ("normals", normals, 8)):
            tile = max(side // tiles, 1)
            file.create_dataset(name, data=image, chunks=(tile, tile, 1), compression="gzip")
    with _create_hdf5_file(f"{directory}/voxelgrid/output_{camera}.hdf5") as file:
        latents = _generate_latents(rng, distance, channels)
        file.create_dataset("encoded_voxelgrid", data=latents, compression="gzip")
        # Nothing reads the full grid, so its one chunk stays unwritten.
        shape = (16 * grid,) * 3
        file.create_dataset("voxelgrid", shape, np.uint16, chunks=shape, compression="gzip")
    with _create_hdf5_file(f"{directory}/voxelgrid/output_{camera}_loss_avg.hdf5") as file:
        loss = 0.1 + 100 * np.exp(-np.square(distance)).round(4)
        file.create_dataset("lossmap", data=loss, chunks=loss.shape, compression="gzip")


@contextmanager
def _create_hdf5_file(path: str) -> Iterator[h5py.File]:
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        yield file
    storage.write_bytes(path, image.getvalue(), durable=False)


def _render_view(rng: np.random.Generator, side: int) -> tuple[NDArray[np.uint8], Doubles]:
    """The colours and the normals, which are in 0..1, of one view."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, side, dtype=np.float32)] * 2, indexing="ij")
    normals, albedo = _trace_surfaces(rng, x, y)

    lamp_x, lamp_y = rng.uniform(-0.7, 0.7, 2).tolist()
    light = np.array([lamp_x, lamp_y, 1], np.float32) / np.float32(np.hypot(lamp_x, 1))
    falloff = 1 / (1 + 0.6 * (np.square(x - lamp_x) + np.square(y - lamp_y)))
    shade = (0.25 + 0.75 * (normals @ light).clip(0, 1)) * falloff
    colors = _blend_neighbours(rng, 255 * albedo * shade[..., None])
    colors += 0.4 * rng.standard_normal(colors.shape, np.float32)

    # Real normals are stored as float64, but have the precision of float32.
    encoded = _blend_neighbours(rng, normals * 0.5 + 0.5).clip(0, 1)
    return colors.clip(1, 255).astype(np.uint8), encoded.astype(np.float64)


def _trace_surfaces(rng: np.random.Generator, x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """The unit normal and the albedo at each pixel."""
    # Left, right, ceiling, floor and back wall. Each pixel sees the one that is nearest.
    walls = np.array([[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0], [0, 0, 1]])
    walls = walls + rng.normal(0, 0.15, walls.shape)
    wall = np.argmax([-a * x - b * y + 0.55 * c for a, b, c in walls.tolist()], axis=0)
    normals = walls.astype(np.float32)[wall]
    albedo = rng.uniform(0.4, 1, walls.shape).astype(np.float32)[wall]

    for _ in range(_SPHERE_COUNT):
        left, top, radius = rng.uniform((-0.8, -0.2, 0.1), (0.8, 0.8, 0.3)).tolist()
        u, v = (x - left) / radius, (y - top) / radius
        is_inside = u * u + v * v < 1
        offsets = np.stack([u[is_inside], v[is_inside]], axis=-1)
        facet = np.round(offsets * _RADIAL_FACETS) / _RADIAL_FACETS
        depth = np.sqrt((1 - np.square(facet).sum(axis=-1)).clip(0.05))
        normals[is_inside] = np.column_stack([facet, depth]) + rng.normal(0, 0.02, 3)
        albedo[is_inside] = rng.uniform(0.15, 1, 3)
    return normals / np.linalg.norm(normals, axis=-1, keepdims=True), albedo


def _blend_neighbours(rng: np.random.Generator, image: Floats) -> Floats:
    """Blends each pixel with two neighbours by a random weight, as a path tracer's samples do."""
    for axis in (0, 1):
        weight = 0.5 * rng.random((*image.shape[:2], 1), np.float32)
        image = image + weight * np.diff(image, axis=axis, append=image.take([-1], axis))
    return image


def _compute_signed_distances(rng: np.random.Generator, grid: int) -> Doubles:
    """The distance in cells from each cell to the nearest surface, negative inside solids."""
    cells = np.moveaxis(np.indices((grid,) * 3), 0, -1) + 0.5
    half_extents = rng.uniform(0.3, 0.42, 3) * grid
    distance: Doubles = (half_extents - np.abs(cells - grid / 2)).min(axis=-1)
    for _ in range(_SPHERE_COUNT):
        centre, radius = rng.uniform(0.2, 0.8, 3) * grid, rng.uniform(0.05, 0.12) * grid
        distance = np.minimum(distance, np.linalg.norm(cells - centre, axis=-1) - radius)
    return distance


def _generate_latents(rng: np.random.Generator, distance: Doubles, channels: int) -> Doubles:
    """Imitates an autoencoder: one vector for free space, one for solid, others at surfaces."""
    vectors = np.random.default_rng(0).standard_normal((2, channels), np.float32)
    latents = vectors[(distance < 0).astype(np.intp)]
    is_surface = np.abs(distance) < 0.5
    latents[is_surface] += 0.5 * rng.standard_normal((int(is_surface.sum()), channels), np.float32)
    return latents.astype(np.float64)
