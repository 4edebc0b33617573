"""The encodings `jpeg` and `png`. Every shard format stores them as strings, one for each frame."""

import io
from collections.abc import Mapping
from functools import partial

import numpy as np

from shardmill.core.errors import ShardmillError
from shardmill.core.features import STRING, Array, Column, Feature, Indices, stack_samples

IMAGE_ENCODINGS = {
    "jpeg": "uint8 with 1 or 3 channels",
    "png": "uint8 with 1, 3 or 4 channels, or uint16 with 1",
}
"""What each can hold."""

_PIXEL_TYPES = {
    "jpeg": {("uint8", 1), ("uint8", 3)},
    "png": {("uint8", 1), ("uint8", 3), ("uint8", 4), ("uint16", 1)},
}
_SAVE_OPTIONS = {"jpeg": {"quality": 95}, "png": {"compress_level": 3}}
_TYPICAL_COMPRESSION_RATIO = 10


class ImageDecodeError(ShardmillError):
    """The sample at `index` of a column does not decode to its feature's dtype and shape."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(f"A record {problem}")
        self.index, self.problem = index, problem


def split_image_shape[T](shape: tuple[T, ...]) -> tuple[tuple[T, ...], tuple[T | int, ...]]:
    """Returns the frame axes, and (height, width, channels). Below rank 2, the latter are zeros."""
    if len(shape) < 3:
        return (), (*shape, 1) if len(shape) == 2 else (0, 0, 0)
    return shape[:-3], shape[-3:]


def can_encode_images(feature: Feature) -> bool:
    _, (height, width, channels) = split_image_shape(feature.shape)
    return 0 not in (height, width) and (feature.dtype, channels) in _PIXEL_TYPES[feature.encoding]


def get_stored_features(features: Mapping[str, Feature]) -> Mapping[str, Feature]:
    """Replaces each image feature with strings in the shape of its frame axes."""
    images = {
        name: Feature(STRING, split_image_shape(feature.shape)[0], "bytes_list")
        for name, feature in features.items()
        if feature.encoding in IMAGE_ENCODINGS
    }
    return {**features, **images} if images else features


def estimate_decoded_bytes(
    features: Mapping[str, Feature], records: Indices, sizes: Indices
) -> Indices:
    """The memory that blocks of `records` records and `sizes` bytes need once they are decoded."""
    images = [feature for feature in features.values() if feature.encoding in IMAGE_ENCODINGS]
    ratio = _TYPICAL_COMPRESSION_RATIO if any(feature.varies for feature in images) else 1
    return sizes * ratio + records * sum(feature.nbytes for feature in images)


def encode_images(
    columns: Mapping[str, Column], features: Mapping[str, Feature]
) -> dict[str, Column]:
    """Returns the columns of `get_stored_features`. One that is already encoded is kept."""
    stored = dict(columns)
    for name, feature in features.items():
        if feature.encoding in IMAGE_ENCODINGS and len(column := columns[name]):
            first = column[0] if isinstance(column, list) else column
            if not first.dtype.hasobject:
                encode_sample = partial(_encode_sample, name, feature.encoding)
                stored[name] = stack_samples(list(map(encode_sample, column)))
    return stored


def _encode_sample(name: str, encoding: str, sample: Array) -> Array:
    from PIL import Image

    frame_shape, image_shape = split_image_shape(sample.shape)
    frames, files = sample.reshape(*frame_shape, *image_shape), np.empty(frame_shape, object)
    for index in np.ndindex(frame_shape):
        pixels, file = frames[index], io.BytesIO()
        try:
            image = Image.fromarray(pixels[..., 0] if image_shape[2] == 1 else pixels)
            image.save(file, encoding, **_SAVE_OPTIONS[encoding])
        except (OSError, ValueError) as error:
            problem = f"Cannot store '{name}' of shape {sample.shape} as {encoding} ({error})."
            raise ShardmillError(f"{problem} Add a resize or an expect_shape step.") from None
        files[index] = file.getvalue()
    return files


def decode_images(
    stored: Mapping[str, Column], features: Mapping[str, Feature]
) -> dict[str, Column]:
    """The inverse of `encode_images`. A column whose shape varies is always a list."""
    columns = dict(stored)
    for name, feature in features.items():
        if feature.encoding not in IMAGE_ENCODINGS:
            continue
        samples = []
        for index, files in enumerate(stored[name]):
            try:
                samples.append(_decode_sample(np.array(files, object), feature))
            except (OSError, SyntaxError, ValueError) as error:
                problem = f"has '{name}' that is no {feature.encoding} of {feature} ({error})."
                raise ImageDecodeError(index, problem) from None
        if feature.varies:
            columns[name] = samples
        else:
            shape = [size or 0 for size in feature.shape]
            columns[name] = np.array(samples, feature.dtype).reshape(len(samples), *shape)
    return columns


def _decode_sample(files: Array, feature: Feature) -> Array:
    from PIL import JpegImagePlugin, PngImagePlugin

    is_jpeg = feature.encoding == "jpeg"
    # Unlike `Image.open`, these have no pixel limit, which a dataset's images may exceed.
    open_image = JpegImagePlugin.JpegImageFile if is_jpeg else PngImagePlugin.PngImageFile
    sizes = [size or 0 for size in feature.shape[files.ndim :]]
    if not files.size:
        return np.empty((*files.shape, *sizes), feature.dtype)
    frames = np.stack([np.asarray(open_image(io.BytesIO(data))) for data in files.flat])
    sample = frames.reshape(*files.shape, *frames.shape[1:3], *sizes[2:])
    axes = zip(feature.shape, sample.shape, strict=True)
    if sample.dtype != feature.dtype or any(size not in (None, actual) for size, actual in axes):
        raise ValueError(f"found {sample.dtype} {sample.shape}")
    return sample
