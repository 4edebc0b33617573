import base64
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as hnp
from PIL import Image

from shardmill.report.graphics import compute_histogram, render_thumbnail

RGB = np.random.default_rng(0).integers(0, 256, (9, 12, 3), "u1")


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    "value", [RGB, RGB.transpose(2, 0, 1), np.stack([RGB * 0, RGB, RGB * 0]), encode_png(RGB)]
)
def test_thumbnail_supports_all_axis_orders(value):
    data = base64.b64decode(render_thumbnail(value).partition(",")[2])
    assert np.array_equal(Image.open(io.BytesIO(data)), RGB)


@pytest.mark.parametrize("value", [np.ones(3), np.int64(1), b"text", encode_png(RGB)[:60]])
def test_non_images_have_no_thumbnail(value):
    assert render_thumbnail(value) is None


@pytest.mark.filterwarnings("error")
@given(hnp.arrays(hnp.floating_dtypes(endianness="="), hnp.array_shapes(min_side=0, max_side=17)))
def test_any_float_array_renders(values):
    assert (render_thumbnail(values) or "data:image/").startswith("data:image/")
    finite = values[np.isfinite(values)].astype(float)
    histogram = compute_histogram({"train": finite})
    if histogram and not histogram.clipped:
        assert (histogram.low, histogram.high) == (finite.min(), finite.max())


def test_each_integer_gets_one_bin():
    outline = compute_histogram({"train": np.array([0.0, 0, 2])}).outlines["train"]
    heights = [100 - float(point.split(",")[1]) for point in outline.split()]
    assert heights[1:-1:2] == [96, 0, 48]


def test_histogram_clips_outliers():
    histogram = compute_histogram({"train": np.array([*range(100), 1e9])})
    assert (histogram.clipped, histogram.low, histogram.high) == (True, 1, 99)


def test_16_bit_png_is_rescaled():
    depth = np.linspace(500, 5000, 256).reshape(16, 16).astype("u2")
    data = base64.b64decode(render_thumbnail(encode_png(depth)).partition(",")[2])
    assert np.ravel(Image.open(io.BytesIO(data))).tolist() == list(range(256))


def test_exif_orientation_is_applied():
    exif, file = Image.Exif(), io.BytesIO()
    exif[274] = 8
    Image.fromarray(RGB).save(file, "PNG", exif=exif)
    data = base64.b64decode(render_thumbnail(file.getvalue()).partition(",")[2])
    assert np.array_equal(Image.open(io.BytesIO(data)), np.rot90(RGB))
