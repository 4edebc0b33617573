"""Hashes that are the same on every machine and in every release: splits depend on them."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

import fastcrc
import numpy as np

from shardmill.core.batch import Keys
from shardmill.core.features import Array, Column, Indices

_INTEGER = re.compile(rb"0|-?[1-9][0-9]{0,17}")

crc32c = fastcrc.crc32.iscsi
"""`crc32c(buffer, initial)`, where the optional `initial` is the CRC of the preceding bytes."""


def compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def mix_bits(values: Array) -> Array:
    """SplitMix64's finaliser, on an array of uint64."""
    values = values.copy()
    values ^= values >> 30
    values *= 0xBF58476D1CE4E5B9
    values ^= values >> 27
    values *= 0x94D049BB133111EB
    values ^= values >> 31
    return values


def hash_bytes(items: list[bytes]) -> Array:
    digests = b"".join(hashlib.blake2b(item, digest_size=8).digest() for item in items)
    return np.frombuffer(digests, "<u8").astype(np.uint64)


def hash_numbers(integers: Array, seeds: Array | int = 0) -> Array:
    """Hashes integers, with one seed for each or one for all."""
    return mix_bits((integers.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15 + seeds)


def hash_values(column: Column) -> Array:
    """Hashes each sample. Equal numbers have equal hashes, whatever their dtype."""
    if isinstance(column, np.ndarray) and column.size == len(column):
        column = column.reshape(-1)
        if column.dtype.kind in "biuf":
            return hash_numbers(_encode_numbers(column))
        if column.dtype.kind == "O":
            return hash_bytes(column.tolist())
    samples = list(map(np.asarray, column))
    hashes = hash_bytes(list(map(_encode_array, samples)))
    for index, sample in enumerate(samples):  # A value must not depend on its batch's other shapes.
        if sample.size == 1 and sample.dtype.kind in "biufO":
            hashes[index] = hash_values(sample.reshape(1))[0]
    return hashes


def _encode_numbers(values: Array) -> Array:
    """Returns uint64: the two's complement of an integral value, else its float64 bits."""
    if values.dtype.kind != "f":
        return values.astype(np.uint64)
    floats = np.where(np.isnan(values), np.nan, values.astype(np.float64))
    is_integer = (floats == np.floor(floats)) & (floats >= -(2.0**63)) & (floats < 2.0**64)
    magnitudes = np.where(is_integer, np.abs(floats), 0).astype(np.uint64)
    integers = np.where(floats < 0, -magnitudes, magnitudes)
    return np.where(is_integer, integers, floats.view(np.uint64))


def _encode_array(sample: Array) -> bytes:
    if sample.dtype.kind == "O":
        return b"\0".join(sample.flat)
    values = sample.ravel()
    if sample.dtype.kind == "c":
        values = np.concatenate([values.real, values.imag])
    return _encode_numbers(values).tobytes()


def hash_mixed_values(column: Column) -> Array:
    """Like `hash_values`, but text such as "7" counts as the integer that other files store."""
    hashes = hash_values(column)
    if isinstance(column, np.ndarray) and column.dtype.kind == "O" and column.size == len(column):
        texts = column.ravel().tolist()
        indices = [index for index, text in enumerate(texts) if _INTEGER.fullmatch(text)]
        hashes[indices] = hash_numbers(np.array([int(texts[i]) for i in indices], np.int64))
    return hashes


def hash_keys(keys: Keys) -> Array:
    used, inverse = np.unique(keys.location, return_inverse=True)
    locations = (keys.locations[index] for index in used.tolist())
    hashes = hash_bytes([ascii((file.key, path)).encode() for file, path in locations])
    return hash_numbers(keys.part, hash_numbers(keys.row, hashes[inverse]))


def digest_samples(columns: Sequence[Column], salt: bytes) -> Array:
    """Returns for each sample a 128-bit digest of its dtypes, shapes and bytes in `columns`."""
    digests = []
    for index in range(len(columns[0])):
        digest = hashlib.sha256(salt)
        for column in columns:
            sample = column[index] if isinstance(column, list) else column[index, ...]
            is_text = sample.dtype.hasobject
            lengths = list(map(len, sample.flat)) if is_text else ()
            digest.update(f"{sample.dtype.str}{sample.shape}{lengths}".encode())
            digest.update(b"".join(sample.flat) if is_text else sample.tobytes())
        digests.append(digest.digest()[:16])
    return np.frombuffer(b"".join(digests), "V16")


def find_sorted(sorted_hashes: Array, hashes: Array) -> Indices:
    """Returns the index of each of `hashes` in `sorted_hashes`, or -1 if it is not there."""
    starts = sorted_hashes.searchsorted(hashes)
    return np.where(sorted_hashes.searchsorted(hashes, "right") > starts, starts, -1)
