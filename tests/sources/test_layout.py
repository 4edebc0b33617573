import subprocess
import sys

import pydantic
import pytest

from shardmill.sources import patterns
from shardmill.sources.layout import Layout


def test_layout_parses_flag_strings():
    layout = Layout(
        sample="TILE", tile="24, 64,64", stride="8", edge="Pad", features="a,b/c", attrs="n"
    )
    assert (layout.sample, layout.tile, layout.stride, layout.edge) == (
        "tile",
        (24, 64, 64),
        (8,),
        "pad",
    )
    assert (layout.features, layout.attrs) == (("a", "b/c"), ("n",))
    assert Layout.model_validate(layout.model_dump(mode="json")) == layout


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sample": "tile"}, "need a size"),
        ({"sample": "row", "tile": 4}, "sample: tile"),
        ({"tile": "4,0"}, "greater than 0"),
        ({"tile": "4,4,4", "stride": "1,2"}, "1 or 3 numbers"),
        ({"sample": "file", "axis": 1}, "only for"),
        ({"features": ""}, "at least one"),
        ({"pattern": "{a.__class__}.h5"}, "write a part as"),
        ({"pattern": "{house}.h5", "features": {"x": {"file": "{hose}.npy"}}}, "mean 'house'"),
        ({"features": {"x": {"attr": "kind", "read_as": "label"}}}, "needs 'classes'"),
        ({"features": {"x": {"part": "stem", "path": "y"}}}, "cannot be combined"),
    ],
)
def test_invalid_layout_reports_error(keys, message):
    with pytest.raises(pydantic.ValidationError, match=message):
        Layout(**keys)


def test_pattern_matches_path_suffix():
    pattern = "{house}/voxelgrid/output_{camera:d}.hdf5"
    match = patterns.match_pattern(
        pattern, "gs://b/voxelgrid/output_1/h [1]%é/voxelgrid/output_007.HDF5"
    )
    assert (
        match.fill_template("{house}/{camera}.npy") == "gs://b/voxelgrid/output_1/h [1]%é/007.npy"
    )
    assert match.fill_template("../{camera:d}_{camera:02d}") == "gs://b/voxelgrid/7_07"
    assert patterns.match_pattern(pattern, "/h/voxelgrid/output_7_loss_avg.hdf5") is None
    assert patterns.match_pattern("{a}/{a}_*.h5", "/x/x_1.h5")
    assert patterns.match_pattern("{a}/{a}_*.h5", "/x/y_1.h5") is None
    assert patterns.match_pattern("scan.h5", "/my_scan.h5") is None


def test_h5py_is_only_imported_for_hdf5_files(tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(bytes(5000))
    code = (
        "import sys, shardmill.sources.array_source; from shardmill.sources.tree import describe_file;"
        "print(describe_file(sys.argv[1]), 'h5py' in sys.modules)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code, tmp_path / "a.tfrecord"], text=True
    )
    assert output == "None False\n"
