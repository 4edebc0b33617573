import h5py
import numpy as np
import pytest

from shardmill.synthetic import write_scene


@pytest.mark.parametrize("dark", [False, True])
def test_only_dark_scene_is_under_80_percent_nonzero(tmp_path, dark):
    write_scene(tmp_path, "house", 3, seed=0, side=16, grid=4, channels=2, dark=dark)
    with h5py.File(tmp_path / "house/blenderproc/3.hdf5") as render:
        assert (np.mean(render["colors"][()] != 0) < 0.8) == dark


def test_storage_layout_and_compression_match_real_renders(tmp_path, samples):
    write_scene(tmp_path, "house", 0, seed=0)
    with (
        h5py.File(tmp_path / "house/blenderproc/0.hdf5") as synthetic,
        h5py.File(samples / "renders/0.hdf5") as real,
    ):
        for name in ("colors", "normals"):
            for field in ("shape", "dtype", "chunks", "compression"):
                assert getattr(synthetic[name], field) == getattr(real[name], field)
            size = real[name].id.get_storage_size()
            assert synthetic[name].id.get_storage_size() == pytest.approx(size, rel=0.25)
