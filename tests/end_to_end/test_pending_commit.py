"""Errors while a commit is pending or cannot be made."""

import shutil

import pytest

import shardmill as sm
from shardmill.engine.lease import Lease
from shardmill.storage import conditional
from shardmill.storage.base import ConflictError
from shardmill.verification.integrity import verify_dataset
from tests.reference import convert, write_h5

pytestmark = pytest.mark.slow


def test_verify_does_not_call_a_pending_shard_foreign(tmp_path):
    output = tmp_path / "out"
    (shard,) = convert(output, write_h5(tmp_path / "a.h5", x=[1, 2]), sample="row").shards
    shutil.copy(output / shard.name, output / shard.name.replace("00000", "00001"))
    with pytest.raises(sm.ShardmillError, match="Move it away"):
        verify_dataset(output)
    (lease := Lease(str(output))).acquire()
    assert lease.commit_journal("journal.json", lambda: True)
    with pytest.raises(sm.ShardmillError, match="run its command again"):
        verify_dataset(output)


def test_store_that_refuses_every_precondition_gives_an_error(tmp_path, monkeypatch):
    def raise_conflict(*_):
        raise ConflictError("precondition failed")

    monkeypatch.setattr(conditional, "replace_file", raise_conflict)
    with pytest.raises(sm.ShardmillError, match="supports preconditions"):
        Lease(str(tmp_path)).acquire()
