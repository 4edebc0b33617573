"""Requests to Amazon S3, or to the store that `AWS_ENDPOINT_URL` names."""

import functools
from typing import Any

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from urllib3.exceptions import HTTPError

from shardmill.core.errors import UsageError
from shardmill.storage.objects import MAX_CONNECTIONS, NO_CREDENTIALS, NO_RESPONSE, Content, Entry

_COPY_CONFIG = TransferConfig(
    multipart_threshold=1 << 30, multipart_chunksize=1 << 30, preferred_transfer_client="classic"
)
"""On GPU instances boto3 would choose its native client, which ignores `AWS_ENDPOINT_URL`."""
_TRANSPORT_ERRORS = exceptions.ConnectionError, exceptions.HTTPClientError, HTTPError
_CONTENT_ERRORS = exceptions.IncompleteReadError, exceptions.FlexibleChecksumError
_STATUS_BY_ERROR_CODE = {
    "RequestTimeout": 408,
    "BadDigest": NO_RESPONSE,
    "IncompleteBody": NO_RESPONSE,
    "OperationAborted": 503,
    "ConditionalRequestConflict": 503,
    "InternalError": 500,
    "ExpiredToken": NO_CREDENTIALS,
    "InvalidToken": NO_CREDENTIALS,
}
"""Error codes whose HTTP status does not show whether to retry."""


def _locate_bucket(bucket: str) -> dict[str, str]:
    """The parameters that name `bucket` and its payer in a request."""
    payer, _, name = bucket.rpartition("@")
    if payer not in ("", "requester"):
        raise UsageError(f"s3://{bucket}: for requester pays, expected s3://requester@{name}.")
    return {"Bucket": name} | ({"RequestPayer": payer} if payer else {})


def _create_precondition(version: str | None) -> dict[str, str]:
    if version is None:
        return {}
    return {"IfMatch": version} if version else {"IfNoneMatch": "*"}


def _select_checksum(api: Any) -> dict[str, str]:
    """The algorithm that boto3 uses for a single upload, unless the user has turned it off."""
    has_checksums = api.meta.config.request_checksum_calculation == "when_supported"
    return {"ChecksumAlgorithm": "CRC32"} if has_checksums else {}


class _MultipartUpload:
    def __init__(self, api: Any, location: dict[str, str]) -> None:
        # S3 requires the checksum that the parts will have to be declared at the start.
        self._api, self._checksum = api, _select_checksum(api)
        response = api.create_multipart_upload(**location, **self._checksum)
        self._upload = location | {"UploadId": response["UploadId"]}
        self._parts: list[dict[str, Any]] = []

    def send_part(self, data: bytes, is_last: bool) -> None:
        part = {"PartNumber": len(self._parts) + 1}
        response = self._api.upload_part(Body=data, **self._upload, **part, **self._checksum)
        part |= {name: response[name] for name in ("ETag", "ChecksumCRC32") if name in response}
        if is_last:
            parts = {"Parts": [*self._parts, part]}
            self._api.complete_multipart_upload(MultipartUpload=parts, **self._upload)
        self._parts.append(part)

    def abort(self) -> None:
        self._api.abort_multipart_upload(**self._upload)


class S3Client:
    advice = (
        "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and check that the account "
        "may list the bucket and get its objects (for an output, also put and delete them). "
        "For a requester-pays bucket, write s3://requester@BUCKET."
    )

    @functools.cached_property
    def _api(self) -> Any:
        config = Config(max_pool_connections=MAX_CONNECTIONS, retries={"total_max_attempts": 1})
        try:
            session = boto3.Session()
            if session.get_credentials() is None:  # Public buckets need none.
                config = config.merge(Config(signature_version=UNSIGNED))
            return session.client("s3", config=config)
        except ValueError as error:
            raise UsageError(f"The AWS settings are wrong: {error}") from None

    def get_status(self, error: Exception) -> int | None:
        if isinstance(error, exceptions.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", NO_RESPONSE)
            code = error.response.get("Error", {}).get("Code")
            return _STATUS_BY_ERROR_CODE.get(code, int(status))
        if isinstance(error, _TRANSPORT_ERRORS + _CONTENT_ERRORS):
            return NO_RESPONSE
        if isinstance(error, exceptions.ParamValidationError):
            return 400
        # The rest are about the profile, the credentials or their renewal.
        return NO_CREDENTIALS if isinstance(error, exceptions.BotoCoreError) else None

    def stat_object(self, bucket: str, key: str) -> Entry:
        head = self._api.head_object(**_locate_bucket(bucket), Key=key)
        return Entry(key, head["ContentLength"], head["ETag"], head["ETag"])

    def list_page(
        self, bucket: str, prefix: str, recursive: bool, size: int, token: str | None
    ) -> tuple[list[Entry], str | None]:
        options = _locate_bucket(bucket) | ({} if recursive else {"Delimiter": "/"})
        options |= {"ContinuationToken": token} if token else {}
        page = self._api.list_objects_v2(Prefix=prefix, MaxKeys=size, **options)
        items = page.get("Contents", ())
        entries = [Entry(item["Key"], item["Size"], item["ETag"]) for item in items]
        return entries, page.get("NextContinuationToken")

    def read_object(self, bucket: str, key: str, start: int, stop: int | None) -> Content:
        range_options = {} if stop is None else {"Range": f"bytes={start}-{stop - 1}"}
        response = self._api.get_object(**_locate_bucket(bucket), Key=key, **range_options)
        return response["Body"].read(), response["ETag"]

    def write_object(self, bucket: str, key: str, data: bytes, version: str | None) -> None:
        options = _locate_bucket(bucket) | _create_precondition(version)
        self._api.put_object(Key=key, Body=data, **options)

    def start_upload(self, bucket: str, key: str) -> _MultipartUpload:
        return _MultipartUpload(self._api, _locate_bucket(bucket) | {"Key": key})

    def move_object(self, bucket: str, key: str, target_key: str) -> bool:
        return False

    def copy_object(self, bucket: str, key: str, target_bucket: str, target_key: str) -> None:
        options = _locate_bucket(bucket)
        source = {"Bucket": options["Bucket"], "Key": key}
        options |= _locate_bucket(target_bucket) | _select_checksum(self._api)
        self._api.copy(source, options.pop("Bucket"), target_key, options, Config=_COPY_CONFIG)

    def delete_object(self, bucket: str, key: str, version: str | None) -> None:
        self._api.delete_object(Key=key, **_locate_bucket(bucket), **_create_precondition(version))
