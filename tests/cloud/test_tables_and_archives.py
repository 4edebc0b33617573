"""Tables, archives and readers in both object stores."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill import storage
from tests.input_formats.reading import assert_equal, convert_samples
from tests.storage.test_archives import encode_file, encode_npy, write_archive

pytestmark = pytest.mark.slow


def test_inputs_in_a_bucket(bucket, tmp_path):
    values = np.arange(3)
    files = {
        "a.parquet": encode_file(lambda file: pq.write_table(pa.table({"data": values}), file, 2)),
        "a.csv": b"data\n0\n1\n2\n",
    }
    for name in ("a.tar", "a.tar.gz", "a.zip"):
        files[name] = write_archive(tmp_path / name, {"x/1.npy": encode_npy(values)}).read_bytes()
    for name, content in files.items():
        storage.write_bytes(f"{bucket}/{name}", content)
        assert_equal(convert_samples(f"{bucket}/{name}", sample="row")["data"], values)
    columns = convert_samples(f"{bucket}/*.zip", sample="row", reader=lambda p: {"x": np.load(p)})
    assert_equal(columns["x"], values)
