"""Steps on images. A sample is (height, width), or (..., height, width, channels)."""

import io
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from shardmill.core.batch import Batch, Rejected
from shardmill.core.errors import Invalid
from shardmill.core.features import Array, Column, format_shape, get_dtype_name, stack_samples
from shardmill.core.image_encoding import split_image_shape
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.units import AnyCase, Listed
from shardmill.steps.arguments import define_step
from shardmill.steps.base import Outcome, SampleRejectedError, SingleFeatureStep, require_numbers

_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP")
_JPEG_SIGNATURE = b"\xff\xd8"
_PNG_BIT_DEPTH_OFFSET = 24
_Length = Annotated[int, Field(ge=1, le=65535)]


@define_step
class DecodeImage(SingleFeatureStep):
    """Decodes each string, or each uint8 vector along the last axis, to (height, width, channels)."""

    mode: Annotated[Literal["rgb", "rgba", "gray", "index"] | None, AnyCase] = None
    """By default each image keeps its own."""
    takes_options: ClassVar[bool] = True

    def __call__(self, batch: Batch) -> Iterator[Outcome]:
        arrays = dict(batch.arrays)
        column = arrays.pop(self.feature)
        if not len(batch):  # The shape is unknown without data, so the schema omits the feature.
            yield Batch(arrays, batch.keys)
        decoded: dict[int, Array] = {}
        for index, sample in enumerate(column):
            try:
                is_bytes = isinstance(sample, bytes)
                decoded[index] = self._decode_sample(np.array(sample, object if is_bytes else None))
            except Invalid as error:
                keys = batch.keys.take(slice(index, index + 1))
                yield Rejected(keys, error.reason, f"'{self.feature}': {error.detail}")
        # A column has one dtype, and PNG files have 8 or 16 bits.
        for _, run in groupby(decoded, lambda index: decoded[index].dtype):
            indices = list(run)
            images = stack_samples([decoded[index] for index in indices])
            yield batch.take(np.array(indices)).replace_column(self.feature, images)

    def _decode_sample(self, sample: Array) -> Array:
        if sample.dtype.hasobject:
            frame_shape, files = sample.shape, list(sample.flat)
        elif sample.dtype == np.uint8 and sample.ndim:
            frame_shape = sample.shape[:-1]
            files = [sample[index].tobytes() for index in np.ndindex(frame_shape)]
        else:
            detail = f"decode_image needs strings or uint8 vectors, found {sample.dtype}"
            raise Invalid(RejectionReason.WRONG_DTYPE, detail)
        frames = list(map(self._decode_file, files))
        if len({(frame.shape, frame.dtype) for frame in frames}) != 1:
            detail = "decode_image needs one or more frames of equal size and mode"
            raise Invalid(RejectionReason.WRONG_SHAPE, detail)
        return np.stack(frames).reshape(*frame_shape, *frames[0].shape)

    def _decode_file(self, data: bytes) -> Array:
        from PIL import Image, ImageOps, UnidentifiedImageError

        from shardmill.input_formats.image.file import read_orientation
        from shardmill.input_formats.image.modes import PixelFormat, convert_pixels

        if data.startswith(_JPEG_SIGNATURE):  # Padding would pass for the rest of a truncated file.
            data = data.rstrip(b"\0")
        try:
            image = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
            image.load()
        except UnidentifiedImageError:
            detail = f"the bytes are none of {', '.join(_IMAGE_FORMATS)}"
            raise Invalid(RejectionReason.CORRUPT_DATA, detail) from None
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise Invalid(RejectionReason.CORRUPT_DATA, f"cannot decode it ({error})") from None
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise Invalid(RejectionReason.WRONG_FRAME_COUNT, "decode_image takes no animation")
        bit_depth = data[_PNG_BIT_DEPTH_OFFSET] if image.format == "PNG" else 8
        dtype = "uint16" if image.mode == "I;16" else "uint8"
        if not self.mode and (image.mode == "P" or (bit_depth == 16 and dtype == "uint8")):
            remedy = f"Give the mode, as in 'decode_image: {{{self.feature}: rgb}}'"
            detail = f"the image has a palette or 16-bit colour. {remedy}"
            raise Invalid(RejectionReason.WRONG_IMAGE_MODE, detail)
        own_mode = "gray" if len(image.getbands()) == 1 else "rgb"
        mode = self.mode or ("rgba" if image.has_transparency_data else own_mode)
        if read_orientation(image) > 1:
            ImageOps.exif_transpose(image, in_place=True)
        return convert_pixels(image, bit_depth, PixelFormat(mode, dtype), lossless=False)


class _AxisMap(NamedTuple):
    """The input interval `start` to `stop` becomes `length` output pixels from `offset` on."""

    start: float
    stop: float
    offset: int
    length: int

    def get_nearest_indices(self) -> Array:
        centres = (np.arange(self.length) + 0.5) * (self.stop - self.start) / self.length
        return (self.start + centres).astype(np.int64)

    def map_coordinates(self, values: Array) -> Array:
        scaled: Array = (values - self.start) * self.length / (self.stop - self.start)
        return np.asarray(scaled.clip(0, self.length) + self.offset)


@define_step
class Resize(SingleFeatureStep):
    """Resizes each frame to `size`, as (height, width). `crop` and `pad` keep the aspect ratio."""

    size: Annotated[tuple[_Length, _Length], Listed]
    fit: Annotated[Literal["stretch", "crop", "pad"], AnyCase] = "stretch"
    interpolation: Annotated[
        Literal["nearest", "bilinear", "bicubic", "lanczos"] | None, AnyCase
    ] = None
    """By default nearest for bools and for integers of 32 bits or more, else bilinear."""
    boxes: Annotated[tuple[str, ...], Listed] = ()
    """Features with (x0, y0, x1, y1) in pixels on their last axis, which follow the image."""
    takes_options: ClassVar[bool] = True

    @property
    def reads(self) -> frozenset[str]:
        return frozenset([self.feature, *self.boxes])

    def __call__(self, batch: Batch) -> Iterator[Outcome]:
        columns = {name: batch.arrays[name] for name in (self.feature, *self.boxes)}
        if not any(isinstance(column, list) for column in columns.values()):
            parts = [batch]
        else:
            parts = [batch.take(slice(index, index + 1)) for index in range(len(batch))]
        results: dict[int, dict[str, Array]] = {}
        for index, part in enumerate(parts):
            try:
                results[index] = self._resize_arrays(part)
            except SampleRejectedError as error:
                yield Rejected(part.keys, error.reason, f"'{self.feature}' {error.detail}")
        if len(results) == len(parts) == 1:
            yield Batch(batch.arrays | results[0], batch.keys)
        elif results:
            kept = batch.take(np.array([*results]))
            resized: dict[str, Column] = {
                name: stack_samples([arrays[name][0] for arrays in results.values()])
                for name in columns
            }
            yield Batch(kept.arrays | resized, kept.keys)

    def _resize_arrays(self, batch: Batch) -> dict[str, Array]:
        """Resizes samples of one shape."""
        values = np.asarray(batch.arrays[self.feature])
        if values.dtype.hasobject:
            detail = "is bytes, and resize needs pixels. Add --decode, or a decode_image step"
            raise SampleRejectedError(RejectionReason.WRONG_DTYPE, detail)
        require_numbers(values)
        frame_shape, (height, width, channels) = split_image_shape(values.shape[1:])
        if not (height and width and channels):
            detail = f"has shape {format_shape(values.shape[1:])}, which is not that of an image"
            raise SampleRejectedError(RejectionReason.WRONG_SHAPE, detail)
        rows, columns = self._map_axes(height, width)
        frames = values.reshape(-1, height, width, channels)
        output = np.zeros((len(frames), *self.size, channels), values.dtype)
        content = output[:, rows.offset :, columns.offset :][:, : rows.length, : columns.length]
        is_label = values.dtype.kind == "b" or (values.dtype.kind != "f" and values.itemsize >= 4)
        interpolation = self.interpolation or ("nearest" if is_label else "bilinear")
        if interpolation == "nearest":
            content[:] = frames[
                :, rows.get_nearest_indices()[:, None], columns.get_nearest_indices()
            ]
        else:
            for frame, target in zip(frames, content, strict=True):
                target[:] = _interpolate_frame(frame, rows, columns, interpolation)
        shape = (len(values), *frame_shape, *self.size, *values.shape[1:][len(frame_shape) + 2 :])
        boxes = {n: _map_boxes(n, np.asarray(batch.arrays[n]), rows, columns) for n in self.boxes}
        return {self.feature: output.reshape(shape), **boxes}

    def _map_axes(self, *lengths: int) -> Iterator[_AxisMap]:
        pairs = list(zip(lengths, self.size, strict=True))
        scale = (max if self.fit == "crop" else min)(target / length for length, target in pairs)
        for length, target in pairs:
            margin = max(length - target / scale, 0) / 2 if self.fit == "crop" else 0
            scaled = max(round(length * scale), 1) if self.fit == "pad" else target
            yield _AxisMap(margin, length - margin, round((target - scaled) / 2), scaled)


def _interpolate_frame(frame: Array, rows: _AxisMap, columns: _AxisMap, method: str) -> Array:
    from PIL import Image

    def resize_pixels(pixels: Array) -> Array:
        size, box = (
            (columns.length, rows.length),
            (columns.start, rows.start, columns.stop, rows.stop),
        )
        return np.asarray(
            Image.fromarray(pixels).resize(size, Image.Resampling[method.upper()], box)
        )

    dtype = frame.dtype
    if dtype == np.uint8 and frame.shape[2] == 3:
        return resize_pixels(frame)
    planes = np.moveaxis(frame if dtype == np.uint8 else frame.astype(np.float32), 2, 0)
    resized = np.stack(list(map(resize_pixels, planes)), axis=2)
    if dtype.kind == "f" or dtype == np.uint8:
        return resized
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    rounded: Array = np.rint(resized, dtype=np.float64).clip(low, high)
    return rounded


def _map_boxes(name: str, boxes: Array, rows: _AxisMap, columns: _AxisMap) -> Array:
    if boxes.dtype.kind not in "iuf" or boxes.shape[1:][-1:] != (4,):
        actual = f"{get_dtype_name(boxes.dtype)} {format_shape(boxes.shape[1:])}"
        detail = f"needs x0, y0, x1, y1 on the last axis of its boxes '{name}', which is {actual}"
        raise SampleRejectedError(RejectionReason.WRONG_SHAPE, detail)
    result, coordinates = np.empty(boxes.shape, np.float32), boxes.astype(np.float64)
    result[..., 0::2] = columns.map_coordinates(coordinates[..., 0::2])
    result[..., 1::2] = rows.map_coordinates(coordinates[..., 1::2])
    return result
