import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.input_formats.reading import (
    assert_equal,
    assert_invalid,
    assert_regions_equal,
    convert_file,
    convert_samples,
    create_values,
    open_tree,
)

ZLIB, GRAY = {"compression": "zlib"}, {"photometric": "minisblack"}


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((40, 50), "u2", {}),
        ((400, 500), ">f4", {"byteorder": ">", "bigtiff": True}),
        (
            (40, 50),
            "i2",
            {"compression": "lzw", "predictor": True, "rowsperstrip": 7, "byteorder": ">"},
        ),
        ((40, 50), "f4", {"compression": "zstd", "predictor": True, "tile": (16, 32)}),
        ((40, 50), "?", {"rowsperstrip": 9}),
        ((1, 50), "u1", ZLIB | {"tile": (16, 16), "metadata": None}),
        ((40, 50, 1), "u1", ZLIB),
        ((40, 50, 3), "u1", {"compression": "jpeg", "tile": (16, 16)}),
        ((40, 50, 3), "u1", {"compression": "packbits", "rowsperstrip": 16}),
        ((13, 40, 50), "u2", ZLIB | GRAY | {"planarconfig": "separate", "tile": (16, 16)}),
        ((5, 40, 50), "u2", ZLIB | {"volumetric": True, "tile": (2, 16, 16)}),
        ((2, 5, 40, 50), "u2", ZLIB | {"ome": True, "metadata": {"axes": "CZYX"}}),
        ((2, 5, 40, 50), "u2", {"imagej": True, "truncate": True}),
        ((2, 1, 5, 40, 50, 3), "u1", ZLIB | {"rowsperstrip": 11}),
        ((50,), "u1", ZLIB),
    ],
)
def test_regions_match_tifffile(tmp_path, shape, dtype, options):
    values = create_values(shape, dtype) if dtype != "?" else create_values(shape) > 60
    tifffile.imwrite(path := tmp_path / "a.tif", values, **options)
    assert_regions_equal(path, "", tifffile.imread(path))


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["jpeg", "group4", "tiff_lzw"])
def test_pages_written_by_libtiff_match_tifffile(tmp_path, compression):
    mode = "1" if compression == "group4" else "RGB"
    first, *others = (Image.fromarray(v).convert(mode) for v in create_values((3, 40, 50, 3), "u1"))
    first.save(path := tmp_path / "a.tif", compression=compression, append_images=others)
    assert_regions_equal(path, "", tifffile.imread(path))


@pytest.mark.slow
def test_class_directories_give_labels(tmp_path):
    for name in ("forest", "river"):
        (tmp_path / name).mkdir()
        tifffile.imwrite(tmp_path / name / "a.tif", create_values((4, 4)))
    columns = convert_samples(tmp_path)
    assert (sorted(columns), columns["label"]) == (["class_name", "image", "label"], [0, 1])


@pytest.mark.slow
def test_further_series_and_levels_have_paths(tmp_path):
    values = create_values((32, 32))
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as writer:
        writer.write(values, subifds=1, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25})
        writer.write(values[::2, ::2], subfiletype=1)
        writer.write(values[:5])
    sample = convert_file(path, features="image,level/1,series/1", attrs="spacing,axes")
    assert_equal(sample["level/1"], values[::2, ::2])
    assert_equal(sample["series/1"], values[:5])
    assert (sample["spacing"].tolist(), sample["axes"].item()) == ([0.25, 0.5], b"YX")
    with open_tree(path) as tree:
        assert "several series" in tree.get_node("").notes[0].text


@pytest.mark.slow
def test_geotiff_is_scaled_and_has_affine(tmp_path):
    values = np.array([[[2, 4], [-1, 6]]], "i2")
    items = '<Item sample="0" role="scale">0.5</Item><Item sample="1" role="offset">10</Item>'
    tags = [
        (33550, "d", 3, (30, 20, 0)),
        (33922, "d", 6, (0, 0, 0, 1000, 5000, 0)),
        (42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>"),
        (42113, "s", 0, "-1"),
    ]
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, values, extratags=tags, planarconfig="contig", metadata=None, **GRAY)
    sample = convert_file(path, attrs="affine,nodata")
    assert_equal(sample["image"].squeeze(), [[1, 14], [np.nan, 16]])
    assert sample["affine"].tolist() == [[30, 0, 1000], [0, -20, 5000], [0, 0, 1]]
    assert_equal(convert_file(path, decode=False)["image"], tifffile.imread(path))


@pytest.mark.slow
def test_absent_tile_reads_as_nodata_with_note(tmp_path):
    tiles = iter([np.ones((16, 16), "i2"), None])
    options = {
        "shape": (16, 32),
        "dtype": "i2",
        "tile": (16, 16),
        "extratags": [(42113, "s", 0, "-9")],
    }
    tifffile.imwrite(path := tmp_path / "a.tif", tiles, **options, **ZLIB)
    assert_equal(convert_file(path)["image"], np.repeat([[1, -9]] * 16, 16, 1).astype("i2"))
    with open_tree(path) as tree:
        assert "absent strip or tile" in tree.get_node("").notes[0].text


@pytest.mark.slow
@pytest.mark.parametrize("kept_fraction", [0.001, 0.3, 0.6, 0.95])
@pytest.mark.parametrize(
    "options",
    [{}, ZLIB, ZLIB | {"metadata": None}, {"ome": True}, {"imagej": True, "truncate": True}],
)
def test_truncated_stack_is_invalid(tmp_path, options, kept_fraction):
    tifffile.imwrite(path := tmp_path / "a.tif", create_values((5, 40, 50)), **options)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    assert_invalid(path, "cannot be read|bytes, but needs")


@pytest.mark.slow
def test_short_strip_is_not_padded(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", create_values((40, 50)), compression="lzw")
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["StripByteCounts"].overwrite(500)
    assert_invalid(path, "a strip or tile cannot be read")
