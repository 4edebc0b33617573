import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.sources.harness import load_samples

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


@pytest.mark.parametrize(
    ("mode", "decoded"),
    [("RGB", "RGB"), ("RGBA", "RGBA"), ("L", "L"), ("1", "L"), ("I;16", "I;16")],
)
def test_decoded_images_always_have_a_channel_axis(tmp_path, mode, decoded):
    image = (
        Image.fromarray(PIXELS[..., 0] * np.uint16(257))
        if mode == "I;16"
        else Image.fromarray(PIXELS).convert(mode)
    )
    image.save(tmp_path / "a.png")
    (pixels,) = load_samples(tmp_path / "a.png", decode=True).column("image")
    np.testing.assert_array_equal(pixels, np.atleast_3d(image.convert(decoded)), strict=True)


def test_16_bit_color_is_not_reduced_to_8_bits(tmp_path):
    def encode_chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    body = encode_chunk(b"IDAT", zlib.compress(b"\0abcdef")) + encode_chunk(b"IEND", b"")
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + body)
    assert load_samples(tmp_path / "a.png", sample="file", decode=True).reasons() == {
        "a.png": "wrong dtype"
    }
    assert len(load_samples(tmp_path / "a.png").samples) == 1


@pytest.mark.parametrize("decode", [None, True])
@pytest.mark.parametrize("name", ["a.png", "a.JPG"])
@pytest.mark.parametrize("lenient", [False, True])
def test_truncated_image_is_corrupt(tmp_path, monkeypatch, name, decode, lenient):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", lenient)
    Image.fromarray(PIXELS).save(tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-200])
    assert load_samples(tmp_path / name, decode=decode).reasons() == {name: "corrupt data"}


@pytest.mark.parametrize(
    ("directories", "labels"),
    [(["dog", "cat", "n10", "n9"], [1, 0, 2, 3]), (["10", "2", "0"], [2, 1, 0])],
)
def test_class_is_inferred_from_directory(tmp_path, directories, labels):
    paths = [tmp_path / directory / f"{directory}.jpg" for directory in directories]
    for path in paths:
        path.parent.mkdir()
        Image.fromarray(PIXELS).save(path)
    (tmp_path / "README.md").write_text("About these images")
    result = load_samples([*paths, tmp_path / "README.md"])
    assert result.column("image") == [path.read_bytes() for path in paths]
    assert result.column("class_name") == [directory.encode() for directory in directories]
    assert result.column("label") == labels
    assert not result.rejected
    assert list(result.notes) == ["left out .md files, which hold no arrays"]


def test_png_bit_flip_is_detected(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(PIXELS % 4).save(path)
    original = path.read_bytes()
    for offset in range(original.index(b"IDAT") + 4, original.index(b"IEND") - 4):
        path.write_bytes(original[:offset] + bytes([original[offset] ^ 4]) + original[offset + 1 :])
        assert load_samples(path, sample="file", decode=True).reasons() == {"a.png": "corrupt data"}
