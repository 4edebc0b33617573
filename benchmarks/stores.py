"""Object stores on loopback, each behind a proxy that counts requests and can inject faults."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qsl, quote, urlsplit

HOST = "127.0.0.1"
ENDPOINT_VARIABLES = {"gs": "STORAGE_EMULATOR_HOST", "s3": "AWS_ENDPOINT_URL"}
"""The environment variable that sets each client's endpoint."""

_COMMANDS = {
    "gs": ["gcp_storage_emulator", "start", "--in-memory", "--quiet", "--host", HOST, "--port"],
    "s3": ["moto.server", "--host", HOST, "--port"],
}

Fault = int | Literal["cut"] | None
"""An HTTP status to respond with, or "cut" for a response that is truncated halfway."""


Response = tuple[int, dict[str, str], bytes]


class Request(NamedTuple):
    method: str
    path: str
    response_bytes: int


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler: type[BaseHTTPRequestHandler]) -> None:
        super().__init__((HOST, 0), handler)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # Workers are killed when a run ends.
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read_body(self) -> bytes:
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def write_response(self, status: int, headers: dict[str, str], content: bytes) -> None:
        self.send_response_only(status)
        for name, value in ({"content-length": str(len(content))} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: Any) -> None:
        pass


class Store(Server):
    def __init__(self, scheme: str, port: int) -> None:
        self.scheme, self._port, self._lock = scheme, port, threading.RLock()
        self.requests: list[Request] = []
        self.fault: Callable[[str, str], Fault] = lambda method, path: None
        self.has_move = True
        super().__init__(_Proxy)
        self.environment = {ENDPOINT_VARIABLES[scheme]: f"http://{HOST}:{self.server_port}"}

    def send_request(
        self, method: str, path: str, body: bytes = b"", headers: Any = None
    ) -> Response:
        # The GCS emulator serves one request at a time, and drops connections that queue up.
        with (
            self._lock,
            contextlib.closing(http.client.HTTPConnection(HOST, self._port)) as connection,
        ):
            connection.request(method, path, body, dict(headers or {}))
            response = connection.getresponse()
            response_headers = {
                k.lower(): v for k, v in response.getheaders() if k.lower() != "connection"
            }
            return response.status, response_headers, response.read()

    def forward_request(self, method: str, path: str, body: bytes, headers: Any) -> Response:
        """Adds what the GCS emulator lacks: `ifGenerationMatch`, and the atomic move."""
        url = urlsplit(path)
        query = dict(parse_qsl(url.query))
        with self._lock:
            if expected := query.get("ifGenerationMatch"):
                object_path = url.path.removeprefix("/upload")
                if url.path != object_path:  # The name is in the metadata, which comes first.
                    metadata = json.loads(body[body.index(b"{") :].partition(b"\r\n")[0])
                    object_path += "/" + quote(metadata["name"], safe="")
                status, _, content = self.send_request("GET", object_path)
                if expected != (json.loads(content)["generation"] if status == 200 else "0"):
                    return 412, {}, b""
            source, separator, target = url.path.partition("/moveTo/")
            if not (separator and self.has_move):
                return self.send_request(method, path, body, headers)
            response = self.send_request(
                "POST", f"{source}/copyTo/b/{source.split('/')[4]}/{target}"
            )
            self.send_request("DELETE", source)
            return response

    def reset(self, bucket: str) -> str:
        """Leaves one empty bucket, and returns its URL."""
        if self.scheme == "gs":
            self.send_request("GET", "/wipe")
            # The emulator slows down with each object that it keeps, deleted ones included.
            bucket_config = {"name": bucket, "softDeletePolicy": {"retentionDurationSeconds": "0"}}
            content_type = {"Content-Type": "application/json"}
            self.send_request(
                "POST", "/storage/v1/b", json.dumps(bucket_config).encode(), content_type
            )
        else:
            self.send_request("POST", "/moto-api/reset")
            self.send_request("PUT", f"/{bucket}")
        self.requests.clear()
        self.fault, self.has_move = lambda method, path: None, True
        return f"{self.scheme}://{bucket}"


class _Proxy(Handler):
    server: Store

    def _forward_request(self) -> None:
        body, fault = self.read_body(), self.server.fault(self.command, self.path)
        if isinstance(fault, int):
            status, headers, content = fault, {}, b""
        else:
            status, headers, content = self.server.forward_request(
                self.command, self.path, body, self.headers
            )
        self.server.requests.append(Request(self.command, self.path, len(content)))
        if fault == "cut":
            self.close_connection = True
            if not content:
                return
            content = content[: len(content) // 2]
        self.write_response(status, headers, content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _forward_request


@contextlib.contextmanager
def run_store(scheme: str) -> Iterator[Store]:
    """Starts gcp-storage-emulator for `gs`, or moto for `s3`."""
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", *_COMMANDS[scheme], str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_listening(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{' '.join(command)} ended with {process.returncode}")
                time.sleep(0.05)
            with Store(scheme, port) as store:
                yield store
        finally:
            process.kill()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
