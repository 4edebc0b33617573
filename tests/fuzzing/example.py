"""The `Example` parser, against protobuf. It may reject unusual encodings, but never misparse."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from shardmill.core.features import STRING, Feature
from shardmill.output_formats.tfrecord.framing import RecordError, frame_payloads
from shardmill.output_formats.tfrecord.parse import locate_features, parse_examples, read_values
from tests.output_formats.conftest import _example_class

Example = _example_class("true")

_LISTS = {
    "bytes_list": Feature(STRING, (None,), "bytes_list"),
    "float_list": Feature("float32", (None,), "float_list"),
    "int64_list": Feature("int64", (None,), "int64_list"),
}
_SHAPED = [Feature("int16", (None, None), "raw"), Feature("float32", (2,), "float_list")]
_SEPARATOR = b"\xfe\xfe"


class Target:
    """Input: a mode, and one or more payloads. Ten or more records are parsed all at once."""

    def __init__(self, scratch: Path) -> None:
        lists = {
            "a": {"bytes_list": {"value": [b"abcd"]}},
            "a/shape": {"int64_list": {"value": [1, 2]}},
            "b": {"float_list": {"value": [1.5, -2]}},
            "c": {"int64_list": {"value": [-1, 300]}},
            "d": {"bytes_list": {"value": [b"", b"x" * 130]}},
            "e": {},
        }
        payloads = [
            _example_class(packed)(features={"feature": features}).SerializeToString()
            for packed in ("true", "false")
            for features in (lists, *({name: entry} for name, entry in lists.items()))
        ]
        self.seeds = [bytes([mode]) + entry for mode in (0, 1) for entry in payloads]
        item = b"\x1a\x03\n\x01\x07"
        payloads += [  # Protobuf merges a list, or a feature, that is given twice.
            _encode_field(1, _encode_field(1, _encode_field(1, b"c") + value))
            for value in (_encode_field(2, item * 2), _encode_field(2, item) * 2)
        ]
        self.seeds += [b"\1" + entry + _SEPARATOR + entry for entry in payloads]

    def __call__(self, data: bytes) -> None:
        payloads = data[1:].split(_SEPARATOR)[:3] * (10 if data[:1] > b"\0" else 1)
        try:
            examples = list(map(Example.FromString, payloads))
        except DecodeError:
            examples = []
        with contextlib.suppress(RecordError):
            _compare_with_protobuf(payloads, examples)
        for example in examples:
            example.DiscardUnknownFields()
        if examples:  # As protobuf writes them, they must not be rejected.
            _compare_with_protobuf(
                [example.SerializeToString() for example in examples], examples, strict=True
            )


def _encode_field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2, len(content)]) + content


def _compare_with_protobuf(
    payloads: list[bytes], examples: list[Any], strict: bool = False
) -> None:
    records = frame_payloads(payloads)
    locations = locate_features(records)
    if examples:
        assert locations.keys() == {
            name for example in examples for name in example.features.feature
        }
    for name in locations:
        stored = [example.features.feature.get(name) for example in examples]
        kinds = {"absent" if entry is None else entry.WhichOneof("kind") for entry in stored}
        for kind, feature in _LISTS.items():
            fits = kinds <= {kind, None}
            try:
                values, counts = read_values(records.data, locations, name, feature)
            except RecordError:
                assert not (strict and fits), "a valid list was rejected"
                continue
            assert fits, "a list was read as another kind"
            if examples:
                lists = [getattr(entry, kind).value for entry in stored]
                assert counts.tolist() == list(map(len, lists)), "a list has the wrong length"
                expected = np.array(
                    [value for entry in lists for value in entry], feature.numpy_dtype
                )
                assert np.array_equal(values.ravel(), expected, equal_nan=kind == "float_list")
    for name, feature in zip("ab", _SHAPED, strict=True):
        with contextlib.suppress(RecordError):
            assert len(parse_examples(records, {name: feature})[name]) == len(payloads)
