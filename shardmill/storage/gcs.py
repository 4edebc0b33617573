"""Requests to Google Cloud Storage."""

import base64
import functools
import http.client
import os
from typing import Any

import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError, from_http_response
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

from shardmill.core.errors import ShardmillError
from shardmill.core.hashing import crc32c
from shardmill.storage.objects import MAX_CONNECTIONS, NO_CREDENTIALS, NO_RESPONSE, Content, Entry

_UPLOAD_TIMEOUT_SECONDS = 900
"""The timeout covers a whole part, and all workers may share one slow connection."""
_HTTP_ERRORS = requests.RequestException, urllib3.exceptions.HTTPError, http.client.HTTPException
_TRANSPORT_ERRORS = *_HTTP_ERRORS, ConnectionError, TimeoutError, TransportError, DataCorruption
_CONTENT_TYPE = "application/octet-stream"
_LIST_FIELDS = "items(name,size,crc32c,generation),nextPageToken"


class _ResumableUpload:
    """A retry sends the whole part unless GCS has it all, since GCS skips bytes that it has."""

    def __init__(self, session: Any, url: str) -> None:
        self._session, self._url, self._size, self._crc = session, url, 0, 0
        self._is_retry = False

    def send_part(self, data: bytes, is_last: bool) -> None:
        size, crc = self._size + len(data), crc32c(data, self._crc)
        headers = {"Content-Range": f"bytes {self._size}-{size - 1}/{size if is_last else '*'}"}
        if is_last:
            headers["X-Goog-Hash"] = f"crc32c={base64.b64encode(crc.to_bytes(4)).decode()}"
        is_retry, self._is_retry = self._is_retry, True
        is_stored = is_retry and self._put_bytes(b"", {"Content-Range": "bytes */*"}, size, is_last)
        if not (is_stored or self._put_bytes(data, headers, size, is_last)):
            raise ConnectionError(f"GCS stored fewer than {size:,} bytes.")
        self._size, self._crc, self._is_retry = size, crc, False

    def _put_bytes(self, data: bytes, headers: dict[str, str], size: int, is_last: bool) -> bool:
        """Returns whether GCS then has `size` bytes or, if `is_last`, the finished object."""
        timeout = _UPLOAD_TIMEOUT_SECONDS
        response = self._session.put(self._url, data, headers=headers, timeout=timeout)
        if not response.ok:
            raise from_http_response(response)
        has_range = not is_last and response.headers.get("Range") == f"bytes=0-{size - 1}"
        return bool(response.status_code != 308 or has_range)

    def abort(self) -> None:
        self._session.delete(self._url)


class GcsClient:
    advice = (
        "Sign in with `gcloud auth application-default login`, and check that the account has the "
        "role Storage Object User on the bucket (Storage Object Viewer is enough for inputs). "
        "For a requester-pays bucket, write gs://PROJECT@BUCKET."
    )

    def __init__(self) -> None:
        self._buckets_without_move: set[str] = set()

    @functools.cached_property
    def _api(self) -> Any:
        try:
            api = Client(project=None)
        except DefaultCredentialsError:
            if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                raise
            api = Client.create_anonymous_client()  # Public buckets need no credentials.
        # It would ask for buckets' metadata on threads of its own, also while workers are forked.
        api._bucket_metadata_cache = None
        for adapter in api._http.adapters.values():  # A new one would lack a client certificate.
            adapter.init_poolmanager(requests.adapters.DEFAULT_POOLSIZE, MAX_CONNECTIONS)
        return api

    def _get_bucket(self, bucket: str) -> Any:
        project, _, name = bucket.rpartition("@")
        return self._api.bucket(name, user_project=project or None)

    def _get_blob(self, bucket: str, key: str) -> Any:
        return self._get_bucket(bucket).blob(key)

    def get_status(self, error: Exception) -> int | None:
        if isinstance(error, GoogleAPICallError) and "requester pays" in str(error).lower():
            return 403
        if isinstance(error, GoogleAPICallError):
            return int(error.code or NO_RESPONSE)
        if isinstance(error, InvalidResponse):
            return int(error.response.status_code)
        if isinstance(error, GoogleAuthError) and not isinstance(error, TransportError):
            return NO_RESPONSE if error.retryable else NO_CREDENTIALS
        return NO_RESPONSE if isinstance(error, _TRANSPORT_ERRORS) else None

    def stat_object(self, bucket: str, key: str) -> Entry:
        blob = self._get_blob(bucket, key)
        blob.reload(retry=None)
        return _create_entry(blob)._replace(version=str(blob.generation))

    def list_page(
        self, bucket: str, prefix: str, recursive: bool, size: int, token: str | None
    ) -> tuple[list[Entry], str | None]:
        options = {"prefix": prefix, "page_size": size, "page_token": token, "retry": None}
        options |= {"delimiter": None if recursive else "/", "fields": _LIST_FIELDS}
        listing = self._api.list_blobs(self._get_bucket(bucket), **options)
        return [_create_entry(blob) for blob in next(listing.pages)], listing.next_page_token

    def read_object(self, bucket: str, key: str, start: int, stop: int | None) -> Content:
        blob = self._get_blob(bucket, key)
        # A range has no checksum to verify.
        range_options = {} if stop is None else {"start": start, "end": stop - 1, "checksum": None}
        data = blob.download_as_bytes(
            raw_download=True, single_shot_download=True, retry=None, **range_options
        )
        # Google's tools would decompress it, so these are not the bytes that were uploaded.
        if blob.content_encoding == "gzip" and not key.lower().endswith(".gz"):
            raise ShardmillError(
                f"gs://{bucket}/{key} is stored with Content-Encoding: gzip, and cannot be read "
                "in parts. Upload it again without -z, -Z or --gzip-local."
            )
        return data, blob.generation

    def write_object(self, bucket: str, key: str, data: bytes, version: str | None) -> None:
        options = {"checksum": "crc32c", "timeout": _UPLOAD_TIMEOUT_SECONDS, "retry": None}
        self._get_blob(bucket, key).upload_from_string(
            data, _CONTENT_TYPE, if_generation_match=_parse_generation(version), **options
        )

    def start_upload(self, bucket: str, key: str) -> _ResumableUpload:
        url = self._get_blob(bucket, key).create_resumable_upload_session(_CONTENT_TYPE, retry=None)
        return _ResumableUpload(self._api._http, url)

    def move_object(self, bucket: str, key: str, target_key: str) -> bool:
        if bucket not in self._buckets_without_move:
            blob = self._get_blob(bucket, key)
            try:
                blob.bucket.move_blob(blob, target_key, retry=None)
            except GoogleAPICallError as error:
                if error.code not in (400, 405, 501):
                    raise
                self._buckets_without_move.add(bucket)
        return bucket not in self._buckets_without_move

    def copy_object(self, bucket: str, key: str, target_bucket: str, target_key: str) -> None:
        source, target = self._get_blob(bucket, key), self._get_blob(target_bucket, target_key)
        token = None
        while token := target.rewrite(source, token=token, retry=None)[0]:
            pass

    def delete_object(self, bucket: str, key: str, version: str | None) -> None:
        generation = _parse_generation(version)
        self._get_blob(bucket, key).delete(if_generation_match=generation, retry=None)


def _parse_generation(version: str | None) -> int | None:
    return None if version is None else int(version or 0)


def _create_entry(blob: Any) -> Entry:
    return Entry(blob.name, blob.size, blob.crc32c or str(blob.generation))
