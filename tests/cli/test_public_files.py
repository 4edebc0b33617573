"""`inspect` and `init` on every public sample file."""

import itertools

import pydicom
import pytest
import yaml

import shardmill
from shardmill.cli.commands import init, inspect
from shardmill.core.errors import ShardmillError

pytestmark = pytest.mark.slow

SAMPLE_COUNTS = {
    "audio/*": 1,
    "dicom/*": 1,
    "gqn/**/*.*": 2,
    "hdf5/anndata*": 30,
    "hdf5/compound*": 3,
    "hdf5/d4rl*": 911,
    "hdf5/filter*": 100,
    "hdf5/matlab*": 1,
    "hdf5/ml*": 50,
    "hdf5/netcdf*": 1,
    "hdf5/nexus*": 101,
    "hdf5/nyu*": 1,
    "hdf5/pandas*": 50_000,
    "hdf5/pcam*": 4,
    "hdf5/pytables_enum*": 10,
    "hdf5/pytables_float*": 5,
    "hdf5/pytables_soft*": 2,
    "hdf5/robomimic*": 2,
    "hdf5/stead*": 50,
    "hdf5/tenx*": 1107,
    "hdf5/vlen*": 3,
    "images/*": 1,
    "labels/chexpert*": 2,
    "labels/librispeech*": 38,
    "labels/ljspeech*": 2,
    "labels/open_images*": 67,
    "labels/umi*": 22,
    "matlab5/burgers*": 100,
    "matlab5/stanford*": 20_580,
    "matlab5/svhn*": 3,
    "matlab73/*": 1,
    "netcdf3/bears*": 2,
    "netcdf3/crm*": 1,
    "netcdf3/era*": 10,
    "nifti/*": 1,
    "numpy/fortran*": 11,
    "numpy/pneumonia*": 3,
    "numpy/rl*": 11_200,
    "parquet/int32*": 1000,
    "parquet/list*": 3,
    "renders/*": 1,
    "stylegan/*": 385,
    "tar/*": 2,
    "tfrecord/object*": 36,
    "tfrecord/stylegan*": 50,
    "tfrecord/tfx*": 9988,
    "tiff/*": 1,
    "zarr/anndata*": 30,
    "zarr/ome*": 1,
    "zarr/v3*": 8,
}
"""The samples in the training split of each input that a glob matches."""
ERRORS = {
    "hdf5/pytables_lzo*": "filter 305 .lzo.",
    "tfrecord/nucleus*": "not a tf.train.Example",
    "tfrecord/tft*": "but a SequenceExample",
}


def count_samples(path, capsys):
    """Reads all samples with the recipe that `init` prints for `path`."""
    capsys.readouterr()
    assert init.main([str(path)]) == 0
    recipe = yaml.safe_load(capsys.readouterr().out)
    batches = shardmill.stream(recipe, "train").batches(4096)
    return sum(len(next(iter(batch.values()))) for batch in batches)


@pytest.mark.parametrize("glob", SAMPLE_COUNTS | ERRORS)
def test_input_gets_the_likeliest_layout_or_an_error_with_the_cause(samples, capsys, glob):
    paths = sorted(samples.glob(glob))
    assert paths
    for path in paths:
        assert inspect.main([str(path)]) == 0
        assert path.name in capsys.readouterr().out
        if glob in ERRORS:
            with pytest.raises(ShardmillError, match=ERRORS[glob]):
                init.main([str(path)])
        else:
            assert count_samples(path, capsys) == SAMPLE_COUNTS[glob]


@pytest.mark.parametrize(
    ("glob", "count"),
    [("audio", 3), ("hdf5/pcam*", 4), ("images/*", 9), ("renders/*", 3), ("renders/?.hdf5", 2)],
)
def test_several_files_get_the_likeliest_layout(samples, capsys, glob, count):
    assert count_samples(samples / glob, capsys) == count


def test_dicom_slices_become_one_volume_for_each_directory(samples, tmp_path, capsys):
    image = pydicom.dcmread(samples / "dicom/ct_small_rescale.dcm")
    for series, index in itertools.product("ab", range(3)):
        image.ImagePositionPatient, image.InstanceNumber = [0, 0, index], index + 1
        image.SOPInstanceUID = pydicom.uid.generate_uid()
        (tmp_path / series).mkdir(exist_ok=True)
        image.save_as(tmp_path / series / f"{index}.dcm")
    assert count_samples(tmp_path, capsys) == 2
