import numpy as np
import pytest
from PIL import Image, ImageSequence

from tests.input_formats.reading import assert_equal, assert_invalid, convert_file, create_values

FRAMES = [Image.fromarray(pixels) for pixels in create_values((3, 20, 31, 3), "uint8")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.bmp", "a.gif", "a.webp"])
def test_still_image_is_kept_or_decoded(tmp_path, name):
    FRAMES[0].save(path := tmp_path / name)
    assert convert_file(path)["image"].tobytes() == path.read_bytes()
    with Image.open(path) as image:
        assert_equal(convert_file(path, image_mode="rgb")["image"], image.convert("RGB"))


@pytest.mark.slow
def test_one_bit_bmp_gives_indices(tmp_path):
    mask = create_values((20, 31)) > 60
    Image.fromarray(mask).save(tmp_path / "a.bmp")
    assert_equal(
        convert_file(tmp_path / "a.bmp", image_mode="index")["image"][..., 0], mask.view("u1")
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.gif", "a.webp"])
def test_animation_has_frame_axis(tmp_path, name):
    FRAMES[0].save(path := tmp_path / name, append_images=FRAMES[1:])
    with Image.open(path) as image:
        expected = np.stack([frame.convert("RGB") for frame in ImageSequence.Iterator(image)])
    assert_equal(convert_file(path, decode=True)["image"], expected)
    assert_invalid(path, "an animation has no palette indices", image_mode="index")


@pytest.mark.slow
@pytest.mark.parametrize("decode", [None, True])
@pytest.mark.parametrize("name", ["a.bmp", "a.gif", "a.webp"])
def test_truncated_file_is_invalid(tmp_path, monkeypatch, name, decode):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    FRAMES[0].save(path := tmp_path / name, append_images=[] if name == "a.bmp" else FRAMES[1:])
    path.write_bytes(path.read_bytes()[:-50])
    assert_invalid(path, "image cannot be read", decode=decode)
