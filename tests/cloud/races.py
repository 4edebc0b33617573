"""Seeded races of two appends or overwrites. usage: python -m tests.cloud.races [gs] [s3]

Only one job sends requests at a time, and the seed decides when the other takes its turn. In most
races every lease has expired, so that only the conditional writes protect the dataset.
"""

import contextlib
import io
import itertools
import os
import random
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np

import shardmill
from benchmarks import stores
from shardmill import storage
from shardmill.cli.commands import verify
from shardmill.engine import lease
from shardmill.recipe.compiler import compile_recipe
from shardmill.runners.output_lock import supervise_lease
from shardmill.storage.objects import ObjectStore
from tests.cloud.test_attempts import run_stages

RACE_COUNT = 50
IDS = {"base": range(4), "a": range(10, 14), "b": range(20, 24)}


class Scheduler:
    """Switches between two threads, before seeded requests that change the bucket."""

    def __init__(self, generator):
        self._generator, self._turn = generator, threading.Condition()
        self._runnable, self._local = ["a", "b"], threading.local()
        self._remaining_count = generator.randrange(32)

    def run_thread(self, name, function):
        self._local.name = name
        with self._turn:
            self._turn.wait_for(lambda: self._runnable[0] == name)
            try:
                return function(name)
            finally:
                self._runnable.remove(name)
                self._turn.notify_all()

    def count_request(self):
        self._remaining_count -= 1
        if self._remaining_count < 0:
            self._remaining_count = self._generator.randrange(self._generator.choice([4, 90]))
            self._runnable.reverse()
            self._turn.notify_all()
            self._turn.wait_for(lambda: self._runnable[0] == self._local.name)


def run_race(store, input_directory, seed):
    """Asserts that the dataset is that of a serial order. Returns how many jobs succeeded."""
    generator, output = random.Random(seed), f"{store.reset('test-bucket')}/out"
    store.has_move = generator.random() < 0.5
    modes = {name: generator.choice(["append", "overwrite"]) for name in IDS}
    shard_counts = {name: generator.choice([1, 2]) for name in IDS}
    for name, ids in IDS.items():
        np.savez(input_directory / f"{name}.npz", id=ids)

    def convert(name):
        keys = {"input": str(input_directory / f"{name}.npz"), "output": output, "sample": "row"}
        # An append needs the dataset's settings. Overwrites alone can change the shard count.
        shard_count = 2 if "append" in (modes["a"], modes["b"]) else shard_counts[name]
        recipe = shardmill.Recipe(**keys, num_shards=shard_count, **{modes[name]: True})
        job = lease.attach_lease(compile_recipe(recipe))
        with supervise_lease(job.lease, is_local_job=True):
            list(run_stages(job))

    def apply_jobs(ids, names):
        for name in names:
            ids = sorted({*(ids if modes[name] == "append" else ()), *IDS[name]})
        return ids

    def read_ids():
        with contextlib.redirect_stdout(io.StringIO()) as report:
            assert verify.main([output]) == 0, report.getvalue()
        return sorted(int(sample["id"]) for sample in shardmill.open(output))

    convert("base")
    scheduler, send_request = Scheduler(generator), ObjectStore._send_request

    def send_in_turn(self, verb, *arguments):
        if verb not in ("read", "list"):
            scheduler.count_request()
        return send_request(self, verb, *arguments)

    with (
        mock.patch.object(lease, "TIMEOUT_SECONDS", 3600 if seed % 5 == 0 else 0),
        mock.patch.object(ObjectStore, "_send_request", send_in_turn),
        mock.patch.object(
            ObjectStore, "io_profile", ObjectStore.io_profile._replace(thread_count=1)
        ),
        ThreadPoolExecutor(2) as pool,
    ):
        futures = {name: pool.submit(scheduler.run_thread, name, convert) for name in "ab"}
    errors = {name: future.exception() for name, future in futures.items() if future.exception()}
    for error in errors.values():
        if not isinstance(error, shardmill.ShardmillError | FileNotFoundError):
            raise error
    orders = itertools.permutations(futures.keys() - errors.keys())
    ids = read_ids()
    assert ids in [apply_jobs(list(IDS["base"]), order) for order in orders], (seed, ids, errors)
    for name in errors:
        convert(name)
    assert not errors or read_ids() == apply_jobs(ids, errors), seed
    return 2 - len(errors)


def main(schemes):
    import tests.conftest  # noqa: F401  It keeps the clients away from real endpoints.

    for scheme in schemes:
        with stores.run_store(scheme) as store, tempfile.TemporaryDirectory() as directory:
            os.environ.update(store.environment)
            storage._get_object_store.cache_clear()
            counts = Counter(run_race(store, Path(directory), seed) for seed in range(RACE_COUNT))
        outcomes = ", ".join(f"{counts[count]} with {count}" for count in sorted(counts))
        print(f"{scheme}: no record lost in {RACE_COUNT} races. Jobs that succeeded: {outcomes}.")


if __name__ == "__main__":
    main(sys.argv[1:] or stores.ENDPOINT_VARIABLES)
