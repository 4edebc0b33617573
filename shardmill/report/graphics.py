"""Thumbnails of samples as `data:` URLs, and histograms as SVG polygons in a 100 x 100 viewport."""

import base64
import io
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from shardmill.core.features import Array

_SIZE = 128
_MIN_SIZE = 8
_CHANNEL_COUNTS = (1, 3, 4)
_MAX_PIXELS = 50_000_000
_BIN_COUNT = 48
_TRACE_COLOURS = ("#3b6fd4", "#e08a1e", "#2a9d8f", "#9b5de5")
_DECODE_ERRORS = (OSError, SyntaxError, ValueError, TypeError, struct.error)


def extract_image(values: Array) -> Array | None:
    """A view as (height, width, channels). Of a volume or a stack, it is the middle slice."""
    if values.dtype.kind not in "biuf" or not values.size:
        return None
    while values.ndim >= 2:
        if values.ndim == 2:
            values = values[..., None]
        if values.ndim == 3:
            for view in (values, np.moveaxis(values, 0, -1)):
                if view.shape[2] in _CHANNEL_COUNTS and min(view.shape[:2]) >= _MIN_SIZE:
                    return view[..., :3]
            if values.shape[2] == 1:
                return None
        values = values[len(values) // 2]
    return None


def render_thumbnail(value: Any) -> str | None:
    """An image for an array or an encoded image, a plot for a signal, and otherwise nothing."""
    if isinstance(value, bytes):
        return _render_encoded(value)
    values = np.asarray(value)
    if values.dtype == object:
        return render_thumbnail(values.flat[0]) if values.size else None
    image = extract_image(values)
    if image is None:
        return _render_plot(values)
    step = max(max(image.shape) // (4 * _SIZE), 1)
    image = image[::step, ::step]
    if image.dtype != np.uint8 or image.shape[2] == 1:
        image = np.rint(_rescale_values(image) * 255).astype(np.uint8)
    return _to_png_url(Image.fromarray(image[..., 0] if image.shape[2] == 1 else image))


def render_thumbnails(values: Mapping[str, Any]) -> dict[str, str]:
    """Omits the values that have no thumbnail."""
    return {name: url for name, value in values.items() if (url := render_thumbnail(value))}


def _render_encoded(data: bytes) -> str | None:
    try:
        with Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP", "GIF", "BMP")) as image:
            if image.width * image.height > _MAX_PIXELS:
                return None
            if image.mode.startswith("I"):  # Pillow would clip 16 bits to white.
                return render_thumbnail(np.asarray(image))
            image.draft("RGB", (_SIZE, _SIZE))
            return _to_png_url(ImageOps.exif_transpose(image).convert("RGB"))
    except (*_DECODE_ERRORS, Image.DecompressionBombError):
        return None


def _rescale_values(values: Array) -> Array:
    """Scales to [0, 1]. Values that are not finite become 0."""
    halved = values.astype(np.float64) / 2  # So that the range cannot overflow.
    finite = np.isfinite(halved)
    low, high = (halved[finite].min(), halved[finite].max()) if finite.any() else (0, 0)
    return np.where(finite, (halved - low) / (high - low or 1), 0)


def _to_png_url(image: Image.Image) -> str:
    image.thumbnail((_SIZE, _SIZE))
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _render_plot(values: Array) -> str | None:
    if values.dtype.kind not in "biuf" or values.ndim not in (1, 2) or not values.size:
        return None
    traces = values.reshape(len(values), -1)
    traces = traces.T if len(traces) > traces.shape[1] else traces
    if traces.shape[1] < 2 * _MIN_SIZE:
        return None
    heights = _SIZE * (0.95 - 0.9 * _rescale_values(traces[: len(_TRACE_COLOURS)]))
    starts = np.unique(np.arange(_SIZE) * heights.shape[1] // _SIZE)
    lines = ""
    for trace, colour in zip(heights, _TRACE_COLOURS, strict=False):
        # The extremes of each interval, so that no spike is lost.
        ys = np.stack([np.minimum.reduceat(trace, starts), np.maximum.reduceat(trace, starts)], 1)
        xs = np.repeat(np.linspace(0, _SIZE, len(starts)), 2)
        points = " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(xs, ys.ravel(), strict=True))
        lines += f'<polyline points="{points}" fill="none" stroke="{colour}"/>'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_SIZE} {_SIZE}">{lines}</svg>'
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


class Histogram(NamedTuple):
    low: float
    high: float
    clipped: bool
    """Whether outliers are omitted, because the other values would otherwise fill few bins."""
    outlines: dict[str, str]
    """For each split, the points of an SVG polygon. Heights are fractions of that split's values."""


def compute_histogram(values: Mapping[str, Array]) -> Histogram | None:
    """One histogram for each split, over the same bins. Integer data gets integer bin edges."""
    values = {split: sample for split, sample in values.items() if len(sample)}
    if not values:
        return None
    combined = np.concatenate(list(values.values()))
    low, high = float(combined.min()), float(combined.max())
    inner_low, inner_high = np.quantile(combined, (0.01, 0.99), method="nearest").tolist()
    inner_half_range = inner_high / 2 - inner_low / 2
    clipped = inner_low < inner_high and _BIN_COUNT / 8 * inner_half_range < high / 2 - low / 2
    low, high = (inner_low, inner_high) if clipped else (low, high)
    half_range = high / 2 - low / 2  # The full range can overflow.
    bin_count, half_width = _BIN_COUNT, half_range / _BIN_COUNT
    if half_range < 2**40 and (combined == np.rint(combined)).all():
        width = (high - low) // _BIN_COUNT + 1
        bin_count, half_width = int((high - low) // width) + 1, width / 2
    elif not half_width:
        bin_count, half_width = 1, 1.0
    fractions = {}
    for split, sample in values.items():
        in_range = sample[(low <= sample) & (sample <= high)]
        indices = np.minimum((in_range / 2 - low / 2) / half_width, bin_count - 1).astype(np.int64)
        fractions[split] = np.bincount(indices, minlength=bin_count) / len(sample)
    peak = max(heights.max() for heights in fractions.values())
    outlines = {split: _format_polygon(heights / peak) for split, heights in fractions.items()}
    return Histogram(low, high, clipped, outlines)


def _format_polygon(heights: Array) -> str:
    xs = np.repeat(np.linspace(0, 100, len(heights) + 1), 2)
    ys = 100 - 96 * np.concatenate(([0], np.repeat(heights, 2), [0]))
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
