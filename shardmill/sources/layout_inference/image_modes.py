"""Gives each feature of decoded images one mode and one dtype, from the headers of its files."""

import functools
import random
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardmill import storage
from shardmill.core.batch import InputFile
from shardmill.core.errors import Invalid, UsageError
from shardmill.core.features import Field
from shardmill.core.parallel import map_in_order
from shardmill.sources.layout import Layout, Origin, Origins
from shardmill.sources.opened_input import OpenedInput

if TYPE_CHECKING:
    from shardmill.input_formats.image.modes import PixelFormat

MAX_SAMPLED_FILES = 2000
"""Above this file count, headers are read from a seeded random sample."""

_MAX_LEADING_NON_IMAGES = 16
_MODES_BY_CHANNEL_COUNT = {1: "gray", 3: "rgb", 4: "rgba"}


def resolve_image_modes(
    layout: Layout, features: Origins, files: Sequence[InputFile]
) -> dict[str, Origin]:
    """Returns `features`, with `image_mode` set on each one whose images are decoded."""
    resolved = dict(features)
    count_formats = functools.cache(lambda template: _count_formats(layout, template, files))
    for name, origin in features.items():
        if not (origin.is_array and layout.decodes_images(origin)) or origin.image_mode_inferred:
            continue
        formats, given_mode = count_formats(origin.file), origin.image_mode or layout.image_mode
        if formats is None and origin.image_mode:
            raise UsageError(
                f"feature '{name}' sets image_mode, but is no PNG, JPEG or similar file."
            )
        if formats is not None and (given_mode or formats):
            mode = given_mode or _select_majority_mode(name, formats)
            # The majority's dtype. Indices cannot be rescaled, so they take the widest.
            wide_count = sum(pixel_format.dtype == "uint16" for pixel_format in formats.elements())
            is_wide = wide_count and (mode == "index" or 2 * wide_count >= formats.total())
            dtype = origin.image_dtype or ("uint16" if is_wide else "uint8")
            keys = {"image_mode": mode, "image_mode_inferred": not given_mode, "image_dtype": dtype}
            resolved[name] = origin.model_copy(update=keys)
    if layout.image_mode and not any(origin.image_mode for origin in resolved.values()):
        problem = (
            f"image_mode is '{layout.image_mode}', but no feature is a PNG, JPEG or similar file."
        )
        raise UsageError(problem)
    return resolved


def derive_image_mode(origin: Origin, stored: Field) -> Origin:
    """The origin of decoded images that format version 1 stored, unchanged by steps, as `stored`.

    That version records no mode. If the channel count varies or is 2, images keep their own.
    """
    mode = _MODES_BY_CHANNEL_COUNT.get(stored.shape[2] or 0) if len(stored.shape) == 3 else None
    may_be_image = origin.is_array and origin.path in ("", "image", "data")
    if origin.image_mode or not (may_be_image and mode) or stored.dtype not in ("uint8", "uint16"):
        return origin
    keys = {"image_mode": mode, "image_mode_inferred": True, "image_dtype": stored.dtype}
    return origin.model_copy(update=keys)


def _count_formats(
    layout: Layout, template: str | None, files: Sequence[InputFile]
) -> "Counter[PixelFormat] | None":
    """Counts the readable inputs, or companions named `template`. None if none is an image."""

    def read_format(file: InputFile) -> "PixelFormat | Invalid | None":
        with OpenedInput(layout, file) as opened:
            try:
                image = opened.get_image(template)
                return image.get_pixel_format() if image else None
            except Invalid as error:
                return error

    # Evenly spaced files could all have one format, if formats alternate.
    indices = random.Random(0).sample(range(len(files)), min(len(files), MAX_SAMPLED_FILES))
    thread_count = storage.get_io_profile(files[0].path).thread_count if files else 1
    formats: Counter[PixelFormat] = Counter()
    non_image_count = 0
    for result in map_in_order(read_format, (files[index] for index in indices), thread_count):
        if result is None:
            non_image_count += 1
        elif not isinstance(result, Invalid):
            formats[result] += 1
        if not formats and non_image_count == _MAX_LEADING_NON_IMAGES:
            break
    return None if non_image_count and not formats else formats


def _select_majority_mode(name: str, formats: "Counter[PixelFormat]") -> str:
    """The narrowest mode that holds over half of the images, so a tie selects the wider one."""
    counts = Counter(pixel_format.mode for pixel_format in formats.elements())
    palette_count = counts.pop("index", 0)
    if not counts:
        raise UsageError(
            f"feature '{name}' holds palette images, which may be masks or photos. Set "
            "--image_mode, or image_mode on the feature: 'index' gives class indices, and 'rgb' "
            "or 'rgba' gives colours."
        )
    # If all other images are grey, palette images may be masks, and are not counted as colour.
    if counts["rgb"] or counts["rgba"]:
        counts["rgb" if counts["rgb"] else "rgba"] += palette_count
    if 2 * counts["gray"] > counts.total():
        return "gray"
    return "rgb" if 2 * counts["rgba"] < counts.total() else "rgba"
