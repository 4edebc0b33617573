"""The object stores. Each test gets one empty bucket, and clients that know no other."""

import contextlib

import pytest

from benchmarks import stores
from shardmill import storage
from shardmill.core.tuning import TUNING
from tests.cloud.cases import CASES, commands
from tests.cloud.fake_dataflow import DATAFLOW, FakeDataflow


@pytest.fixture(scope="package")
def servers():
    """Starts a store when it is first asked for."""
    started = {}
    with contextlib.ExitStack() as stack:

        def server(scheme):
            if scheme not in started:
                started[scheme] = stack.enter_context(stores.run_store(scheme))
            return started[scheme]

        yield server


@pytest.fixture(scope="package")
def on_disk(tmp_path_factory):
    """Gives a case's dataset as one worker makes it on a local disk."""
    directories = {case: tmp_path_factory.mktemp(case.__name__) for case in CASES}
    jobs = [
        [*case(f"{directory}/in"), f"--output={directory}/out", "--workers=1"]
        for case, directory in directories.items()
    ]
    commands(jobs)
    return lambda case: directories[case] / "out"


@pytest.fixture(params=["gs", "s3"])
def scheme(request):
    return request.param


@pytest.fixture
def store(scheme, servers, monkeypatch):
    store = servers(scheme)
    for name, value in store.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(TUNING, "retry_delays_seconds", (0,) * 5)
    storage._get_object_store.cache_clear()
    yield store
    storage._get_object_store.cache_clear()


@pytest.fixture
def bucket(store):
    return store.reset("test-bucket")


@pytest.fixture
def dataflow(bucket):
    """A fake Dataflow, with the `flags` that lead to it."""
    with FakeDataflow() as fake:
        endpoint = f"--dataflow_endpoint=http://localhost:{fake.server_port}"
        fake.flags = [*DATAFLOW, "--no_auth", endpoint]
        yield fake
