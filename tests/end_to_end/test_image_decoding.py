"""Modes, orientations, frames and damage of PNG and JPEG files, against Pillow and TensorFlow."""

import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import shardmill
from tests.reference import read_rejections, run_command

pytestmark = pytest.mark.slow

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
RGB = Image.fromarray(PIXELS)
GRAY = RGB.convert("L")
PALETTE = RGB.quantize(16)
TRANSLUCENT = Image.fromarray(np.dstack([PIXELS, PIXELS[..., 0]]))
GRAY_16 = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 256 + PIXELS[..., 1])
INDICES = PIXELS[..., :1] % 4


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encode_image(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write_images(images, directory="images"):
    """Writes each image or encoded file under its name. The format is judged by the bytes."""
    Path(directory).mkdir(exist_ok=True)
    for name, image in images.items():
        Path(directory, name).write_bytes(image if type(image) is bytes else encode_image(image))


def run_convert(**keys):
    recipe = shardmill.Recipe(**{"input": "images", "output": "out", "max_invalid": "100%"} | keys)
    return shardmill.convert(recipe, workers=1, progress=False)


def convert_images(images, **keys):
    """Returns the value of each valid file and the reason for each invalid one, by file name."""
    write_images(images)
    run_convert(features={"image": "image", "name": {"part": "stem"}}, **keys)
    values = {sample["name"].decode(): sample["image"] for sample in shardmill.open("out")}
    return values, {Path(row["file"]).name: row["reason"] for row in read_rejections(Path("out"))}


def assert_pixels_equal(actual, expected):
    np.testing.assert_array_equal(actual, np.atleast_3d(expected), strict=True)


def decode_with_pillow(name, mode):
    with Image.open(Path("images", name)) as image:
        return (image.convert("RGBA") if image.has_transparency_data else image).convert(mode)


def create_chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def create_png(width, height, bit_depth, color_type, compressed, interlaced=0):
    header = struct.pack(">II5B", width, height, bit_depth, color_type, 0, 0, interlaced)
    chunks = {b"IHDR": header, b"IDAT": compressed, b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(create_chunk, chunks, chunks.values()))


def insert_before_iend(png, chunk):
    return png[:-12] + chunk + png[-12:]


def create_exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


MIXED_IMAGES = {
    "rgb": RGB,
    "gray": GRAY,
    "bilevel": RGB.convert("1"),
    "palette": PALETTE,
    "cmyk": encode_image(RGB.convert("CMYK"), "JPEG"),
    "gray_jpeg": encode_image(GRAY, "JPEG"),
    "opaque_rgba": RGB.convert("RGBA"),
    "opaque_gray_alpha": GRAY.convert("LA"),
    "gray_rgb": GRAY.convert("RGB"),
    "unused_key": encode_image(Image.fromarray(PIXELS | 1), transparency=(0, 0, 0)),
    "blank_rgba": Image.new("RGBA", RGB.size),
    "translucent": TRANSLUCENT,
    "translucent_gray": TRANSLUCENT.convert("LA"),
    "rgb_key": encode_image(RGB, transparency=RGB.getpixel((0, 0))),
    "gray_key": encode_image(GRAY, transparency=GRAY.getpixel((0, 0))),
    "bilevel_key": encode_image(RGB.convert("1"), transparency=1),
    "palette_key": encode_image(PALETTE, transparency=3),
    "palette_alpha": TRANSLUCENT.quantize(16),
}
TRANSPARENT_NAMES = set(list(MIXED_IMAGES)[-7:])
COLOR_NAMES = {"rgb", "palette", "cmyk", "opaque_rgba", "unused_key"}


@pytest.mark.parametrize(
    ("mode", "invalid_names"),
    [("RGB", TRANSPARENT_NAMES), ("L", TRANSPARENT_NAMES | COLOR_NAMES), ("RGBA", set())],
)
def test_images_convert_to_majority_mode_only_without_loss(mode, invalid_names):
    images = MIXED_IMAGES | {f"majority{index}": RGB.convert(mode) for index in range(20)}
    values, reasons = convert_images(images, decode=True)
    assert reasons == dict.fromkeys(invalid_names, "wrong image mode")
    assert values.keys() == images.keys() - invalid_names
    for name, pixels in values.items():
        assert_pixels_equal(pixels, decode_with_pillow(name, mode))


@pytest.mark.parametrize(("image_mode", "mode"), [("rgb", "RGB"), ("gray", "L"), ("RGBA", "RGBA")])
def test_given_mode_converts_every_image_and_implies_decode(image_mode, mode):
    values, _ = convert_images(MIXED_IMAGES, image_mode=image_mode)
    for name in MIXED_IMAGES:
        assert_pixels_equal(values[name], decode_with_pillow(name, mode))


def test_majority_counts_more_than_five_files():
    gray_indices = (0, 5, 10, 15, 20)
    images = {f"{index:02d}": GRAY if index in gray_indices else RGB for index in range(21)}
    values, _ = convert_images(images, decode=True)
    assert [pixels.shape for pixels in values.values()] == [(24, 40, 3)] * 21


def test_ycck_jpeg_decodes_as_rgb():
    cmyk = encode_image(RGB.convert("CMYK"), "JPEG")
    transform_offset = cmyk.index(b"Adobe") + 11
    ycck = cmyk[:transform_offset] + b"\2" + cmyk[transform_offset + 1 :]
    values, _ = convert_images({"ycck": ycck}, decode=True)
    assert_pixels_equal(values["ycck"], decode_with_pillow("ycck", "RGB"))


@pytest.mark.parametrize(("majority", "minority"), [(GRAY, GRAY_16), (GRAY_16, GRAY)])
def test_minority_bit_depth_is_invalid_by_default(majority, minority):
    values, reasons = convert_images({"a": majority, "b": majority, "c": minority}, decode=True)
    assert_pixels_equal(values["a"], majority)
    assert reasons == {"c": "wrong dtype"}


@pytest.mark.parametrize(
    ("image_mode", "majority", "minority", "expected"),
    [
        ("gray", GRAY, GRAY_16, PIXELS[..., 0]),
        ("rgb", RGB, GRAY_16, PIXELS[..., [0, 0, 0]]),
        ("gray", GRAY_16, GRAY, np.asarray(GRAY, np.uint16) * 257),
        ("index", GRAY_16, GRAY, np.asarray(GRAY, np.uint16)),
        ("index", GRAY, GRAY_16, GRAY_16),
        (
            "rgb",
            RGB,
            create_png(1, 1, 16, 2, zlib.compress(b"\0abcdef")),
            np.uint8([[list(b"ace")]]),
        ),
    ],
    ids=range(6),
)
def test_given_mode_converts_bit_depth(image_mode, majority, minority, expected):
    values, _ = convert_images({"a": majority, "b": majority, "c": minority}, image_mode=image_mode)
    assert_pixels_equal(values["c"], expected)


def create_palette_mask():
    mask = Image.fromarray(INDICES[..., 0])
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 9, 9, 9])
    return mask


def test_palette_images_alone_require_a_mode():
    with pytest.raises(shardmill.UsageError, match=r"palette images.*--image_mode"):
        convert_images({"a": PALETTE, "b": PALETTE}, decode=True)


def test_palette_masks_beside_a_gray_mask_do_not_become_colors():
    images = {"a": create_palette_mask(), "b": create_palette_mask(), "gray": GRAY}
    assert convert_images(images, decode=True)[1] == dict.fromkeys("ab", "wrong image mode")


def test_index_mode_gives_stored_class_numbers():
    packed = np.packbits(np.unpackbits(INDICES, axis=2)[..., 6:].reshape(24, -1), axis=1)
    rows = b"".join(b"\0" + row.tobytes() for row in packed)
    masks = {
        "palette": create_palette_mask(),
        "palette_key": encode_image(create_palette_mask(), transparency=0),
        "gray": Image.fromarray(INDICES[..., 0]),
        "two_bits": create_png(40, 24, 2, 0, zlib.compress(rows)),
        "gray_rgb": Image.fromarray(INDICES[..., [0, 0, 0]]),
    }
    bilevel = Image.fromarray(INDICES[..., 0] > 1)
    values, reasons = convert_images(masks | {"bilevel": bilevel, "rgb": RGB}, image_mode="index")
    for name in masks:
        assert_pixels_equal(values[name], INDICES)
    assert_pixels_equal(values["bilevel"], INDICES >> 1)
    assert reasons == {"rgb": "wrong image mode"}


def test_feature_mode_decodes_only_that_feature():
    write_images({"0.png": RGB})
    write_images({"0.png": create_palette_mask()}, "masks")
    features = {
        "encoded": "image",
        "gray": {"image_mode": "gray"},
        "mask": {"file": "../masks/{stem}.png", "image_mode": "index"},
    }
    run_convert(features=features)
    (sample,) = shardmill.open("out")
    assert sample["encoded"] == encode_image(RGB)
    assert_pixels_equal(sample["gray"], GRAY)
    assert_pixels_equal(sample["mask"], INDICES)


def test_companion_gets_its_own_majority_mode():
    write_images({"0.png": RGB, "1.png": GRAY, "2.png": RGB})
    write_images({"0.png": GRAY.convert("RGB"), "1.png": GRAY, "2.png": GRAY}, "masks")
    run_convert(features={"image": "image", "mask": {"file": "../masks/{stem}.png"}}, decode=True)
    shapes = [(sample["image"].shape, sample["mask"].shape) for sample in shardmill.open("out")]
    assert shapes == [((24, 40, 3), (24, 40, 1))] * 3


@pytest.mark.parametrize(
    "keys", [{"image_mode": "gray"}, {"features": {"image": {"image_mode": "gray"}}}]
)
def test_tiles_are_cut_from_the_upright_converted_image(keys):
    write_images({"0.png": encode_image(RGB, exif=create_exif(8))})
    run_convert(tile=(20, 24), **keys)
    tiles = [sample["image"] for sample in shardmill.open("out")]
    assert_pixels_equal(np.concatenate(tiles), np.rot90(GRAY))


@pytest.mark.parametrize(
    ("keys", "record_count"), [({"decode": True}, 4), ({"image_mode": "gray"}, 7)]
)
def test_append_keeps_the_first_mode(keys, record_count):
    write_images({"0.png": GRAY})
    run_convert(**keys)
    write_images(
        {f"{index}.png": RGB if index > 3 else GRAY.convert("RGB") for index in range(1, 7)}
    )
    run_convert(append=True, **keys)
    assert [sample["image"].shape for sample in shardmill.open("out")] == [
        (24, 40, 1)
    ] * record_count
    recipe = json.loads(Path("out/manifest.json").read_text())["recipe"]
    assert recipe["features"]["image"]["image_mode"] == "gray"


def test_image_mode_flag_converts_and_verifies():
    write_images({"0.png": PALETTE, "1.png": PALETTE})
    converted = run_command(
        "convert", "--input=images", "--output=out", "--image_mode=rgb", "--workers=1"
    )
    assert converted.returncode == 0, converted.stderr
    assert_pixels_equal(shardmill.open("out")[0]["image"], PALETTE.convert("RGB"))
    assert run_command("verify", "out", "--source", "--all").returncode == 0


@pytest.mark.parametrize(
    "keys",
    [
        {"image_mode": "rgb"},
        {"image_mode": "rgb", "decode": False},
        {"features": {"x": {"image_mode": "rgb"}}},
    ],
)
def test_image_mode_that_cannot_apply_is_an_error(keys):
    np.save("x.npy", PIXELS)
    recipe = shardmill.Recipe(input="x.npy", output="out", sample="file")
    with pytest.raises(shardmill.UsageError, match="image_mode"):
        shardmill.convert(recipe, workers=1, progress=False, **keys)


def create_oriented_images():
    images = {}
    for orientation in range(10):
        exif = create_exif(orientation)
        exif_chunk = create_chunk(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))
        images[f"jpeg{orientation}"] = encode_image(RGB, "JPEG", exif=exif)
        images[f"png{orientation}"] = encode_image(PALETTE, exif=exif)
        large_png = encode_image(RGB.resize((200, 120)), compress_level=0)
        images[f"trailing{orientation}"] = insert_before_iend(large_png, exif_chunk)
    return images


def test_decoding_applies_exif_orientation():
    images = create_oriented_images()
    values, _ = convert_images(images, decode=True)
    for name, data in images.items():
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
        assert_pixels_equal(values[name], expected)
    assert values["trailing6"].shape == (200, 120, 3)


def test_summary_counts_encoded_images_with_exif_orientation():
    images = create_oriented_images()
    assert convert_images(images)[0] == images
    notes = json.loads(Path("out/manifest.json").read_text())["notes"]
    assert [count for text, count in notes.items() if "EXIF orientation" in text] == [21]


JPEG = encode_image(RGB.resize((96, 96)), "JPEG")
MIDDLE, SCAN_OFFSET = len(JPEG) // 2, JPEG.index(b"\xff\xda")
PNG = encode_image(RGB)
ROWS = b"".join(b"\0" + row.tobytes() for row in PIXELS)
ADAM7_PASSES = [
    PIXELS[row::row_step, column::column_step]
    for column, row, column_step, row_step in zip(
        (0, 4, 0, 2, 0, 1, 0),
        (0, 0, 4, 0, 2, 0, 1),
        (8, 8, 4, 4, 2, 2, 1),
        (8, 8, 8, 4, 4, 2, 2),
        strict=True,
    )
]
INTERLACED_ROWS = b"".join(b"\0" + row.tobytes() for rows in ADAM7_PASSES for row in rows)
VALID_FILES = {
    "jpeg_trailing_bytes": JPEG + b"\xff\x44 trailer",
    "jpeg_extraneous_bytes": JPEG[:-2] + b"\1" * 20 + JPEG[-2:],
    "jpeg_header_gap": JPEG[:SCAN_OFFSET] + b"gap" + JPEG[SCAN_OFFSET:],
    "jpeg_unknown_jfif_version": JPEG.replace(b"JFIF\0\1", b"JFIF\0\7"),
    "jpeg_progressive": encode_image(RGB, "JPEG", progressive=True) + bytes(9),
    "jpeg_restart_markers": encode_image(RGB, "JPEG", restart_marker_rows=1),
    "jpeg_blank": encode_image(Image.new("L", (999, 999)), "JPEG", progressive=True),
    "png_trailing_bytes": PNG + b"trailer",
    "png_damaged_comment": insert_before_iend(PNG, create_chunk(b"tEXt", b"a\0b")[:-1] + b"x"),
    "png_extra_row": create_png(40, 23, 8, 2, zlib.compress(ROWS)),
    "png_interlaced": create_png(40, 24, 8, 2, zlib.compress(INTERLACED_ROWS), interlaced=1),
    "png_large": encode_image(RGB.resize((900, 900)), compress_level=1),
}
CORRUPT_FILES = {
    "jpeg_invalid_marker": JPEG[:MIDDLE] + b"\xff\x44" + JPEG[MIDDLE + 2 :],
    "jpeg_no_end_marker": JPEG[:-2] + bytes(100),
    "jpeg_short_scan": JPEG[:MIDDLE] + JPEG[-2:],
    "jpeg_short_scan_after_gap": JPEG[:SCAN_OFFSET] + b"gap" + JPEG[SCAN_OFFSET:MIDDLE] + JPEG[-2:],
    "jpeg_false_size": JPEG.replace(b"\x08\0\x60\0\x60", b"\x08\x40\0\x40\0"),
    "png_missing_row": create_png(40, 25, 8, 2, zlib.compress(ROWS)),
    "png_invalid_filter": create_png(40, 24, 8, 2, zlib.compress(ROWS[:121] + b"\7" + ROWS[122:])),
    "png_wrong_adler32": create_png(40, 24, 8, 2, zlib.compress(ROWS)[:-4] + bytes(4)),
    "png_no_adler32": create_png(40, 24, 8, 2, zlib.compress(ROWS)[:-4]),
    "png_no_palette": create_png(120, 24, 8, 3, zlib.compress(ROWS)),
    "png_no_iend": PNG[:-12],
    "png_unknown_critical_chunk": insert_before_iend(PNG, create_chunk(b"ABCD", b"")),
}


@pytest.mark.parametrize("decode", [None, True])
def test_only_undecodable_files_are_invalid(decode):
    values, reasons = convert_images(VALID_FILES | CORRUPT_FILES, decode=decode)
    assert reasons == dict.fromkeys(CORRUPT_FILES, "corrupt data")
    for name, data in VALID_FILES.items():
        np.testing.assert_equal(
            values[name], np.array(decode_with_pillow(name, "RGB")) if decode else data
        )


def test_pillow_pixel_limit_neither_applies_nor_changes(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    values, _ = convert_images({"jpeg": JPEG, "png": PNG}, decode=True)
    assert (values["jpeg"].shape, values["png"].shape) == ((96, 96, 3), (24, 40, 3))
    assert Image.MAX_IMAGE_PIXELS == 100


def test_every_kept_jpeg_decodes_in_pillow_and_tensorflow():
    import tensorflow as tf

    rng = np.random.default_rng(1)
    originals = [JPEG, VALID_FILES["jpeg_progressive"], VALID_FILES["jpeg_restart_markers"]]
    images = {}
    for index in range(450):
        data = bytearray(originals[index % 3])
        data[rng.integers(3, len(data))] = rng.integers(256) if index % 2 else 255
        images[str(index)] = bytes(data)
    values, reasons = convert_images(images)
    assert min(len(values), len(reasons)) > 50
    for data in values.values():
        assert np.asarray(Image.open(io.BytesIO(data))).shape == tf.io.decode_jpeg(data).shape


def create_mpo(second, image_type=0, **options):
    data = encode_image(RGB, "MPO", save_all=True, append_images=[second], **options)
    type_offset = data.index(struct.pack("<I", 0x030000), data.index(b"MPF\0") + 50) + 16
    return data[:type_offset] + struct.pack("<I", image_type) + data[type_offset + 4 :]


MULTI_FRAME_FILES = {
    "apng": encode_image(RGB, save_all=True, append_images=[RGB.rotate(180)]),
    "apng_with_poster": encode_image(
        RGB, save_all=True, default_image=True, append_images=[RGB.rotate(180)]
    ),
    "stereo": create_mpo(RGB.reduce(2), 0x020002),
    "untyped_frames": create_mpo(RGB.rotate(180)),
    "motion_jpeg": JPEG + JPEG,
    "png_stream": PNG + PNG,
}
FILES_WITH_PREVIEWS = {
    "thumbnail": create_mpo(RGB, 0x010001),
    "small_second_image": create_mpo(RGB.reduce(2)),
    "gray_gain_map": create_mpo(GRAY),
    "marked_gain_map": create_mpo(RGB, xmp=b"<HDRGainMap:HDRGainMapVersion>"),
    "stripped_second_image": create_mpo(RGB).partition(b"\xff\xd9")[0] + b"\xff\xd9",
    "appended_preview": JPEG + encode_image(RGB, "JPEG"),
}


def test_decoding_rejects_further_frames_and_ignores_previews():
    values, reasons = convert_images(MULTI_FRAME_FILES | FILES_WITH_PREVIEWS, decode=True)
    assert reasons == dict.fromkeys(MULTI_FRAME_FILES, "wrong shape")
    for name in FILES_WITH_PREVIEWS:
        assert_pixels_equal(values[name], decode_with_pillow(name, "RGB"))


def test_encoded_files_keep_all_frames():
    assert convert_images(MULTI_FRAME_FILES)[0] == MULTI_FRAME_FILES


def test_exif_orientation_cannot_rotate_an_image_away_from_its_mask():
    exif = Image.Exif()
    exif[274] = 6
    for index, mask_size in enumerate([(8, 12), (12, 8)]):
        image = encode_image(Image.new("RGB", (12, 8)), "JPEG", exif=exif)
        write_images({f"{index}.jpg": image, f"{index}.png": Image.new("L", mask_size)})
    features = {"image": {}, "mask": {"file": "{stem}.png"}}
    run_convert(input="images/*.jpg", features=features, decode=True)

    dataset = shardmill.open("out")
    assert dataset.manifest.invalid == {"wrong shape": 1}
    assert dataset.source(0).file == "0.jpg"
