"""Compare-and-swap on files, with an object store's preconditions or a local `flock`."""

from shardmill import storage


def get_version(path: str) -> str | None:
    """A token that changes when the file is replaced, or None if there is no file.

    On S3 it is the ETag, which recurs if the same bytes are written again.
    """
    return storage._get_store(path).get_version(path)


def replace_file(path: str, version: str | None, data: bytes | None, durable: bool = True) -> None:
    """Writes `data`, or deletes the file if `data` is None, provided that it still has `version`.

    Raises `ConflictError` otherwise, which a retried request may do although it has succeeded.
    """
    if version is not None or data is not None:
        storage._get_store(path).replace_file(path, version, data, durable)
