"""The bytes of a record depend on its batch, which must affect neither reruns nor comparisons."""

import numpy as np
import pytest

import shardmill as sm
from shardmill.core.tuning import TUNING
from tests.reference import (
    convert,
    read_column,
    read_directory_contents,
    read_payloads,
    run_command,
    write_h5,
)

pytestmark = pytest.mark.slow

LABELS = np.concatenate([np.arange(200), [-1], np.arange(99) ** 4])


@pytest.mark.parametrize("shuffle", [None, 1])
def test_step_cache_does_not_change_padding(tmp_path, monkeypatch, shuffle):
    inputs = write_h5(tmp_path / "a.h5", label=LABELS, x=np.zeros((300, 50)))
    step = sm.Filter(lambda sample: sample["label"] % 7 != 0)
    options = {"sample": "row", "steps": [step], "split": "train=0.7,test=0.3", "shuffle": shuffle}
    monkeypatch.setattr(TUNING, "partition_bytes", 60_000)
    monkeypatch.setattr(TUNING, "min_encode_bytes", 0)
    for name, seconds in ("cached", -np.inf), ("reread", np.inf):
        monkeypatch.setattr(TUNING, "step_cache_overhead_seconds", seconds)
        convert(tmp_path / name, inputs, **options)
    cached, reread = (read_directory_contents(tmp_path / name) for name in ("cached", "reread"))
    assert cached == reread


def test_verify_and_append_compare_values(tmp_path):
    # The file is too large for a full digest, so its records are compared once it is renamed.
    source = write_h5(tmp_path / "a.h5", label=LABELS, x=np.zeros((300, 200)))
    output = tmp_path / "out"
    options = {"sample": "row", "records_per_shard": 100, "append": True}
    shards = convert(output, source, **options).shards
    sizes = [set(map(len, read_payloads(output / shard.name))) for shard in shards]
    assert list(map(len, sizes)) == [1, 1, 1]
    assert len(set.union(*sizes)) == 3
    assert np.array_equal(read_column(output, "label"), LABELS)
    assert run_command("verify", output, "--source", "--all").returncode == 0

    renamed = source.rename(tmp_path / "b.h5")
    assert convert(output, renamed, **options).written == len(LABELS)
