import io

import numpy as np
import pytest
from PIL import Image, ImageOps

import shardmill as sm
from shardmill.cli.commands import verify
from shardmill.launcher.arguments import PipelineParser
from shardmill.steps.notation import format_step
from tests.reference import convert, read_column, read_rejections, write_h5

PIXELS = np.random.default_rng(0).integers(256, size=(4, 20, 30, 3), dtype=np.uint8)
BILINEAR = Image.Resampling.BILINEAR


def apply_steps(tmp_path, steps, arrays, **keys):
    path = write_h5(tmp_path / "a.h5", **arrays)
    convert(tmp_path / "out", path, sample="row", steps=steps, **keys)
    return {name: read_column(tmp_path / "out", name) for name in arrays}


def encode_image(pixels, image_format):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format)
    return file.getvalue()


@pytest.mark.parametrize(
    ("fit", "resize", "expected_box"),
    [
        ("stretch", Image.Image.resize, [2.4, 3, 12, 12]),
        ("crop", ImageOps.fit, [0.6, 3, 12, 12]),
        ("pad", ImageOps.pad, [2.4, 4, 12, 10]),
    ],
)
def test_resize_equals_pillow_and_moves_boxes(tmp_path, fit, resize, expected_box):
    steps = [{"resize": {"x": {"size": [12, 12], "fit": fit, "boxes": "box"}}}]
    actual = apply_steps(tmp_path, steps, {"x": PIXELS, "box": np.tile([6, 5, 30, 20], (4, 1, 1))})
    expected = [resize(Image.fromarray(pixels), (12, 12), BILINEAR) for pixels in PIXELS]
    np.testing.assert_array_equal(actual["x"], expected)
    np.testing.assert_allclose(actual["box"][0], [expected_box], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_resize_keeps_dtype(tmp_path, dtype):
    values = PIXELS[..., 0].astype(dtype) * 200
    actual = apply_steps(tmp_path, [sm.Resize("x", (7, 9))], {"x": values})["x"]
    expected = np.array([Image.fromarray(v.astype("f4")).resize((9, 7), BILINEAR) for v in values])
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual, expected if dtype == "float32" else expected.round())


def test_index_masks_use_nearest(tmp_path):
    mask = Image.fromarray(PIXELS[0, ..., 0])
    mask.save(tmp_path / "a.png")
    steps = [{"rename": {"image": "mask"}}, {"resize": {"mask": [5, 6]}}]
    convert(tmp_path / "out", tmp_path / "*.png", decode=True, image_mode="index", steps=steps)
    expected = mask.resize((6, 5), Image.Resampling.NEAREST)
    np.testing.assert_array_equal(read_column(tmp_path / "out", "mask")[0, ..., 0], expected)


@pytest.mark.parametrize("is_string", [False, True])
def test_decode_image_reads_padded_bytes_and_rejects_others(tmp_path, is_string):
    files = [encode_image(pixels, "jpeg") for pixels in PIXELS[:2]]
    files += [b"text", files[0][:700], encode_image(PIXELS[2], "png")]
    padded = np.array(files, "S4000")
    stored = padded if is_string else padded.view(np.uint8).reshape(5, -1)
    actual = apply_steps(tmp_path, [{"decode_image": ["x"]}], {"x": stored}, max_invalid=2)
    expected = [Image.open(io.BytesIO(files[index])) for index in (0, 1, 4)]
    np.testing.assert_array_equal(actual["x"], expected)
    assert {line["reason"] for line in read_rejections(tmp_path / "out")} == {"corrupt data"}
    assert verify.main([str(tmp_path / "out"), "--source"]) == 0


def test_clip_keeps_dtype_and_nan(tmp_path):
    arrays = {"x": np.array([-1, np.nan, 0.25, 3], "f4"), "y": np.array([0, 1, 9, 255], "u1")}
    actual = apply_steps(tmp_path, [{"clip": {"x": ["0", "0.5"], "y": [0.5, 1000]}}], arrays)
    np.testing.assert_array_equal(actual["x"], arrays["x"].clip(0, 0.5), strict=True)
    np.testing.assert_array_equal(actual["y"], arrays["y"].clip(1, 255), strict=True)


@pytest.mark.parametrize(
    "step",
    [sm.Clip("x", high=1), sm.DecodeImage("x"), sm.Resize("x", (2, 3), "pad", boxes=["box"])],
)
def test_recorded_step_parses(step):
    assert sm.Recipe(steps=[format_step(step)]).steps == (step,)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"clip": {"x": [2, 1]}}, "low <= high"),
        ({"resize": {"x": [2]}}, "too few items"),
        ({"resize": {"x": {"size": [2, 2], "box": "y"}}}, "Did you mean 'boxes'"),
        ({"resize": {name: {"size": [2, 2], "boxes": "box"} for name in "xy"}}, "'box' twice"),
        ({"filter": "x > 1"}, "shardmill.Filter"),
        ({"dedupe": ["x"]}, "recipe key 'deduplicate'"),
    ],
)
def test_invalid_step_names_remedy(entry, message):
    with pytest.raises(sm.UsageError, match=message):
        sm.Recipe(steps=[entry])


def test_unknown_flag_names_step():
    with pytest.raises(sm.UsageError, match="Use the step 'resize:"):
        PipelineParser("convert", None).parse_flags(["--resize", "224"])


def test_functions_get_keys(tmp_path):
    steps = [
        sm.Map(lambda sample, key: {"x": key}),
        sm.Map(lambda sample, key="x": {"x": sample[key]}),
        sm.MapBatch(lambda arrays, keys: arrays | {"y": keys}),
    ]
    actual = apply_steps(tmp_path, steps, {"x": np.arange(2), "y": np.arange(2)})
    assert actual["x"].tolist() == actual["y"].tolist() == [b"a.h5[0]", b"a.h5[1]"]
