"""An object's checksum identifies it after a move."""

import pytest

from shardmill import storage
from shardmill.cli.commands import verify
from tests.cloud.cases import write_table
from tests.reference import convert

pytestmark = pytest.mark.slow


def test_append_follows_a_moved_object(bucket):
    output, keys = f"{bucket}/out", {"input": f"{bucket}/in", "sample": "row", "append": True}
    row_count = len(write_table(f"{bucket}/in/a.h5", 0))
    convert(output, **keys)
    storage.rename_file(f"{bucket}/in/a.h5", f"{bucket}/in/archive/b.h5")
    row_count += len(write_table(f"{bucket}/in/a.h5", 5))
    manifest = convert(output, **keys)
    assert manifest.written == row_count
    assert convert(output, **keys) == manifest
    assert verify.main([output, "--all"]) == 0
