import gzip
import itertools
import json
import random
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

from shardmill import storage
from shardmill.core.errors import Invalid, ShardmillError, UsageError
from shardmill.storage import objects
from shardmill.storage.objects import MAX_CONNECTIONS
from tests.reference import run_command

pytestmark = pytest.mark.slow

DATA = random.Random(0).randbytes(100_000)
NAMES = [
    *("a.h5", "b.nc", "._a.h5", "d/a.h5", "d/e/a.h5", "d/.hidden/a.h5", "dd/a.h5"),
    *("odd [1]/a b+%20é#?.h5", "d/{x}.h5"),
]
PATTERNS = [
    *("", "/*", "/**", "/*.h5", "/**/*.h5", "/d", "/d/**", "/d*/a.h5", "/d/**/a.h5", "/*/*/a.h5"),
    *("/*.{h5,nc}", "/{d,dd}/a.h5", "/.*", "/d/.hidden/*", "/**/.hidden/*", "/[ab].??", "/a.h5"),
    *("/odd [1]/*", "/odd [1]", "/d/{x}.h5", "/nothing", "/a", "/**/e/**"),
]


def test_object_write_read_rename_delete(bucket):
    path, moved = f"{bucket}/a b/é+%20#?.gz", f"{bucket}/moved"
    storage.write_bytes(path, DATA)
    assert storage.read_bytes(path) == DATA
    assert list(storage.match_glob(f"{bucket}/*/*")) == [storage.stat_file(path)]
    with storage.open_ranges(path) as file:
        for offset, size in [(50_000, 9), (0, 8), (99_990, 50), (100_000, 5), (7, 0), (9, 20_000)]:
            assert file.read_at(offset, size) == DATA[offset : offset + size]
    with storage.open_read(path) as file:
        assert file.seek(-10, 2) == len(DATA) - 10
        assert file.read() == DATA[-10:]
        file.seek(0)
        assert b"".join(file) == DATA
    storage.rename_file(path, moved)
    assert not storage.file_exists(path)
    assert storage.read_bytes(moved) == DATA
    storage.delete_file(moved)
    storage.delete_file(moved)
    assert not storage.is_directory(bucket)


@pytest.mark.parametrize("size", [0, 1, 33 << 20])
def test_files_of_any_size(bucket, size):
    data = random.Random(1).randbytes(size)
    storage.write_bytes(f"{bucket}/a", data)
    storage.rename_file(f"{bucket}/a", f"{bucket}/b")
    with storage.open_read(f"{bucket}/b") as file:
        assert file.read() == data


def test_object_globs_equal_local_globs(bucket, tmp_path):
    roots = (bucket, f"{bucket}/in", str(tmp_path))
    for root in reversed(roots):
        for name in NAMES:
            storage.write_bytes(f"{root}/{name}", b"x")
        matches = [{i.path[len(root) :] for i in storage.match_glob(root + p)} for p in PATTERNS]
        if root == str(tmp_path):
            expected = matches
            assert matches[PATTERNS.index("/d/**/a.h5")] == {"/d/a.h5", "/d/e/a.h5"}
        assert dict(zip(PATTERNS, matches, strict=True)) == dict(
            zip(PATTERNS, expected, strict=True)
        )
        storage.delete_tree(root)


@pytest.mark.parametrize("scheme", ["s3"])  # The GCS emulator puts all on one page.
def test_listing_reads_all_pages(bucket, store):
    for index in range(1005):
        store.send_request("PUT", f"/test-bucket/d/{index}", b"x")
    assert len({info.path for info in storage.match_below(bucket, "*/*")}) == 1005
    assert len(store.requests) == 2


@pytest.mark.parametrize("scheme", ["gs"])
def test_gcs_listing_continues_after_empty_and_failed_pages(bucket, store, monkeypatch):
    pages = {
        None: ([], "a+/="),
        "a+/=": (["d/1", "d/2"], "b"),
        "b": ([], "c"),
        "c": (["d/3"], None),
    }

    def ask(method, path, *_):
        query = dict(parse_qsl(urlsplit(path).query))
        assert query["prefix"] == "d/"
        names, token = pages[query.get("pageToken")]
        page = {"items": [{"name": n, "size": "1", "crc32c": "AAAAAA=="} for n in names]}
        page |= {"nextPageToken": token} if "nextPageToken" in query["fields"] and token else {}
        return 200, {}, json.dumps(page).encode()

    monkeypatch.setattr(store, "send_request", ask)
    faults = itertools.cycle([503, None])
    store.fault = lambda method, path: next(faults)
    assert [info.path[-3:] for info in storage.match_below(bucket, "d/*")] == ["d/1", "d/2", "d/3"]
    assert storage.is_directory(f"{bucket}/d")


def test_ignored_range_header_raises(bucket, store, monkeypatch):
    storage.write_bytes(f"{bucket}/a", DATA)
    ask = store.send_request

    def forward_without_range(method, path, body, headers):
        return ask(method, path, body, {k: v for k, v in headers.items() if k.lower() != "range"})

    monkeypatch.setattr(store, "send_request", forward_without_range)
    with storage.open_ranges(f"{bucket}/a") as file, pytest.raises(ShardmillError, match="ranges"):
        file.read_at(50_000, 9)


@pytest.mark.parametrize("scheme", ["gs"])
def test_gzip_content_encoding_raises(bucket, store, monkeypatch):
    compressed = gzip.compress(DATA)
    monkeypatch.setattr(
        store, "send_request", lambda *_: (200, {"content-encoding": "gzip"}, compressed)
    )
    assert storage.read_bytes(f"{bucket}/a.gz") == compressed
    with pytest.raises(ShardmillError, match=r"a\.bin is stored with Content-Encoding"):
        storage.read_bytes(f"{bucket}/a.bin")


@pytest.mark.parametrize("scheme", ["gs"])
def test_upload_timeout_allows_low_bandwidth(bucket, monkeypatch):
    from requests.adapters import HTTPAdapter

    send, rates = HTTPAdapter.send, []

    def record_rate(self, request, **settings):
        rates.append(len(request.body or b"") / settings["timeout"])
        return send(self, request, **settings)

    monkeypatch.setattr(HTTPAdapter, "send", record_rate)
    storage.write_bytes(f"{bucket}/a", bytes(33 << 20))
    assert 0 < max(rates) < 50_000


@pytest.mark.parametrize("scheme", ["gs"])
def test_client_certificate_adapter_is_preserved(bucket, store, monkeypatch):
    from google.auth.transport.requests import AuthorizedSession
    from requests.adapters import HTTPAdapter

    class WithCertificate(HTTPAdapter):
        def add_headers(self, request, **settings):
            pool_sizes.append(self.poolmanager.connection_pool_kw["maxsize"])

    def configure(session, *_):
        session.mount("http://", WithCertificate())

    pool_sizes = []
    monkeypatch.setattr(AuthorizedSession, "configure_mtls_channel", configure)
    assert not storage.is_directory(bucket)
    assert pool_sizes == [MAX_CONNECTIONS]


@pytest.mark.parametrize("scheme", ["s3"])
@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(400, "ExpiredToken", "Access denied"), (409, "OperationAborted", "in 6 attempts")],
)
def test_s3_errors_are_classified_by_code(bucket, store, monkeypatch, status, code, message):
    response = f"<Error><Code>{code}</Code></Error>".encode()
    monkeypatch.setattr(store, "send_request", lambda *_: (status, {}, response))
    with pytest.raises(ShardmillError, match=message):
        storage.write_bytes(f"{bucket}/a", b"x")


@pytest.mark.parametrize("scheme", ["s3"])
def test_copy_avoids_native_boto3_client(bucket, monkeypatch):
    from boto3.s3 import transfer

    fakes = {
        "HAS_CRT": True,
        "has_minimum_crt_version": lambda version: True,
        "awscrt": SimpleNamespace(s3=SimpleNamespace(is_optimized_for_system=lambda: True)),
        "create_crt_transfer_manager": lambda *_: pytest.fail("It would upload to Amazon."),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(transfer, name, fake, raising=False)
    assert transfer._should_use_crt(transfer.TransferConfig())
    storage.write_bytes(f"{bucket}/a", DATA)
    storage.rename_file(f"{bucket}/a", f"{bucket}/b")
    assert storage.read_bytes(f"{bucket}/b") == DATA


def test_parts_are_uploaded_during_the_write_and_retried(bucket, store, monkeypatch):
    monkeypatch.setattr(objects, "PART_BYTES", 5 << 20)
    data = random.Random(2).randbytes(16 << 20)
    faults = iter([503, None, "cut"])
    store.fault = lambda method, path: next(faults, None) if method == "PUT" else None
    with storage.create_file(f"{bucket}/a") as file:
        file.write(data)
        assert sum(request.method == "PUT" for request in store.requests) >= 3
        assert not storage.file_exists(f"{bucket}/a")
    assert storage.read_bytes(f"{bucket}/a") == data


@pytest.mark.parametrize("scheme", ["gs"])
@pytest.mark.parametrize(("has_move", "request_count"), [(True, 2), (False, 5)])
def test_gcs_rename_is_one_request_where_possible(bucket, store, has_move, request_count):
    storage.write_bytes(f"{bucket}/d/a", DATA)
    store.requests.clear()
    store.has_move = has_move
    storage.rename_file(f"{bucket}/d/a", f"{bucket}/d/b")
    storage.rename_file(f"{bucket}/d/b", f"{bucket}/d/c")
    assert len(store.requests) == request_count
    assert [info.path for info in storage.match_glob(bucket)] == [f"{bucket}/d/c"]


def test_directory_markers_are_not_files(bucket):
    for name in ("d_$folder$", "d/e_$folder$", "d/e/a"):
        storage.write_bytes(f"{bucket}/{name}", b"")
    assert [info.path for info in storage.match_glob(bucket)] == [f"{bucket}/d/e/a"]


def test_every_request_names_the_payer(bucket, store, scheme, monkeypatch):
    forward_request, payers = store.forward_request, set()

    def record_payer(method, path, body, headers):
        query = dict(parse_qsl(urlsplit(path).query))
        payers.add(query.get("userProject") or headers.get("x-amz-request-payer"))
        return forward_request(method, path, body, headers)

    monkeypatch.setattr(store, "forward_request", record_payer)
    payer = {"gs": "my-project", "s3": "requester"}[scheme]
    root = bucket.replace("://", f"://{payer}@")
    storage.write_bytes(f"{root}/a", DATA)
    storage.rename_file(f"{root}/a", f"{root}/b")
    assert [storage.read_bytes(info.path) for info in storage.match_glob(root)] == [DATA]
    assert payers == {payer}


def test_public_bucket_needs_no_credentials(bucket, store, scheme, monkeypatch, tmp_path):
    store.send_request("PUT", "/test-bucket/a", DATA, {"x-amz-acl": "public-read"})
    for name in ("GOOGLE_APPLICATION_CREDENTIALS", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for name in ("HOME", "CLOUDSDK_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path))
    if scheme == "gs":  # With an emulator's variable, Google's client would not look for any.
        monkeypatch.setenv("API_ENDPOINT_OVERRIDE", store.environment["STORAGE_EMULATOR_HOST"])
        monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    assert storage.read_bytes(f"{bucket}/a") == DATA


def test_delete_tree_keeps_sibling_prefixes(bucket):
    for name in NAMES:
        storage.write_bytes(f"{bucket}/{name}", b"x")
    storage.delete_tree(f"{bucket}/d")
    remaining = [name for name in NAMES if storage.file_exists(f"{bucket}/{name}")]
    assert remaining == [name for name in NAMES if not name.startswith("d/")]


def test_version_depends_only_on_content(bucket):
    versions = []
    for content in (b"one", b"one", b"two"):
        storage.write_bytes(f"{bucket}/a", content)
        versions.append(storage.stat_file(f"{bucket}/a").modified)
    assert versions[0] == versions[1] != versions[2]


def test_failed_write_keeps_old_object(bucket):
    storage.write_bytes(f"{bucket}/a", b"old")
    with pytest.raises(KeyboardInterrupt), storage.create_file(f"{bucket}/a") as file:
        file.write(bytes(40 << 20))
        raise KeyboardInterrupt
    assert storage.read_bytes(f"{bucket}/a") == b"old"


def create_operations(path):
    return {
        "read": lambda: storage.read_bytes(path),
        "open": lambda: storage.open_read(path),
        "range": lambda: storage.open_ranges(path).__enter__().read_at(1 << 20, 1),
        "rename": lambda: storage.rename_file(path, f"{path}2"),
        "stat": lambda: storage.stat_file(path),
        "match": lambda: list(storage.match_glob(f"{path}/*")),
        "delete": lambda: storage.delete_file(path),
        "write": lambda: storage.write_bytes(path, b"x"),
    }


def test_missing_object_raises_file_not_found(bucket):
    for name in ("read", "open", "range", "rename"):
        with pytest.raises(FileNotFoundError) as raised:
            create_operations(f"{bucket}/a")[name]()
        assert raised.value.filename == f"{bucket}/a"


def test_error_names_missing_bucket(bucket, scheme):
    for operation in create_operations(f"{scheme}://other/a").values():
        with pytest.raises(ShardmillError, match=f"There is no bucket {scheme}://other"):
            operation()


@pytest.mark.parametrize(("status", "message"), [(403, "Access denied"), (503, "in 6 attempts")])
def test_persistent_failure_is_not_os_error_or_invalid(bucket, store, status, message):
    store.fault = lambda method, path: status
    for operation in create_operations(f"{bucket}/a").values():
        with pytest.raises(ShardmillError, match=message) as raised:
            operation()
        assert not isinstance(raised.value, OSError | Invalid)
        assert f"{bucket}/a" in str(raised.value)


@pytest.mark.parametrize("fault", [410, 429, 503, "cut"])
def test_transient_failures_are_retried(bucket, store, fault):
    faults = iter(())

    def run_with_faults(operation):
        nonlocal faults
        faults = itertools.chain([fault, fault], itertools.repeat(None))
        return operation()

    store.fault = lambda method, path: next(faults)
    run_with_faults(lambda: storage.write_bytes(f"{bucket}/a", DATA))
    run_with_faults(lambda: storage.rename_file(f"{bucket}/a", f"{bucket}/b"))
    assert run_with_faults(lambda: storage.read_bytes(f"{bucket}/b")) == DATA
    assert run_with_faults(lambda: storage.stat_file(f"{bucket}/b")).size == len(DATA)
    assert len(run_with_faults(lambda: list(storage.match_below(bucket, "*")))) == 1
    with storage.open_ranges(f"{bucket}/b") as file:
        assert run_with_faults(lambda: file.read_at(20_000, 50_000)) == DATA[20_000:70_000]
    run_with_faults(lambda: storage.delete_file(f"{bucket}/b"))
    assert not storage.is_directory(bucket)


@pytest.mark.parametrize("scheme", ["s3"])  # The GCS emulator does not say which version it sends.
def test_object_replaced_during_read_raises(bucket):
    storage.write_bytes(f"{bucket}/a", DATA)
    with storage.open_read(f"{bucket}/a") as file:
        storage.write_bytes(f"{bucket}/a", DATA[::-1])
        with pytest.raises(ShardmillError, match="was replaced while"):
            file.read()


def test_forked_processes_share_no_connection(bucket):
    paths = [f"{bucket}/{index}" for index in range(3)]
    for path in paths:
        storage.write_bytes(path, path.encode())
    script = (
        "import multiprocessing, sys; from shardmill import storage\n"
        "def read(path): return {storage.read_bytes(path) for _ in range(30)}\n"
        "paths = sys.argv[1:]; read(paths[0])\n"
        "with multiprocessing.get_context('fork').Pool(3) as pool:\n"
        "    assert pool.map(read, paths) == [{path.encode()} for path in paths]\n"
        "assert 'apache_beam' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, *paths], check=True, timeout=60)


@pytest.mark.parametrize(("scheme", "module", "extra"), [("gs", "gcs", "gcp"), ("s3", "s3", "aws")])
def test_error_names_missing_extra(monkeypatch, scheme, module, extra):
    storage._get_object_store.cache_clear()
    monkeypatch.delitem(sys.modules, f"shardmill.storage.{module}", raising=False)
    for library in ("boto3", "google.cloud.storage"):
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ShardmillError, match=rf"needs the \[{extra}\] extra"):
        storage.stat_file(f"{scheme}://bucket/a")


def test_missing_credentials_are_explained(bucket, monkeypatch, scheme, tmp_path):
    monkeypatch.setenv("AWS_PROFILE", "nobody")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "none.json"))
    # With an emulator's variable, Google's client would do without credentials.
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", "http://127.0.0.1:9")
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    with pytest.raises(storage.DeniedError, match={"gs": "gcloud auth", "s3": "AWS_PROF"}[scheme]):
        storage.stat_file(f"{bucket}/a")


@pytest.mark.parametrize("path", ["http://127.0.0.1:9/a", "gs://", "gs://bucket-*/a", "s3:///a"])
def test_invalid_urls_are_rejected(path):
    with pytest.raises(UsageError, match="expected a"):
        list(storage.match_glob(path))


def test_endpoint_without_scheme_is_usage_error(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "127.0.0.1:9")
    result = run_command("inspect", "s3://bucket/a")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "Invalid endpoint" in result.stderr
