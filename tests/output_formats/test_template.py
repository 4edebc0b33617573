"""The reader's fast paths for small records, on hand-built records."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.core.features import Feature
from shardmill.dataset.shard_reader import decode_records
from shardmill.output_formats.tfrecord import parse
from shardmill.output_formats.tfrecord.blocks import BlockTable, compress_records
from shardmill.output_formats.tfrecord.framing import RecordError, frame_payloads

FEATURES = {
    "n": Feature("int64", (), "int64_list"),
    "s": Feature("string", (), "bytes_list"),
    "x": Feature("float32", (2,), "float_list"),
    "r": Feature("int16", (), "raw"),
}
ROWS = st.lists(
    st.tuples(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300), st.binary(max_size=9)),
    min_size=9,
    max_size=20,
)


def encode_varint(value, min_width=1):
    value %= 2**64
    width = max(-(-value.bit_length() // 7), min_width)
    return bytes(value >> 7 * i & 0x7F | 0x80 * (i < width - 1) for i in range(width))


def encode_field(number, content):
    return bytes([number << 3 | 2]) + encode_varint(len(content)) + content


def encode_row(number, text, min_width=1):
    values = {
        b"n": (3, encode_varint(number, min_width)),
        b"s": (1, text),
        b"x": (2, np.array([number % 7, 0], "<f4").tobytes()),
        b"r": (1, np.array(len(text), "<i2").tobytes()),
    }
    entries = (
        encode_field(1, name) + encode_field(2, encode_field(kind, encode_field(1, content)))
        for name, (kind, content) in values.items()
    )
    return encode_field(1, b"".join(encode_field(1, entry) for entry in entries))


def parse_payloads(payloads):
    try:
        columns = parse.parse_examples(frame_payloads(payloads), FEATURES)
    except RecordError as error:
        return str(error)
    return {name: (column.dtype, repr(column.tolist())) for name, column in columns.items()}


@given(ROWS, st.sampled_from([1, 3, 10]), st.sampled_from([1, 20]), st.booleans())
def test_template_parses_unequal_and_padded_records(monkeypatch, rows, min_width, copies, is_equal):
    monkeypatch.setattr(parse, "locate_features", None)
    rows = [(number, b"" if is_equal else text) for number, text in rows] * copies
    records = frame_payloads([encode_row(*row, min_width) for row in rows])
    columns = parse.parse_examples(records, FEATURES)
    assert list(zip(columns["n"].tolist(), columns["s"].tolist(), strict=True)) == rows
    assert columns["x"].tolist() == [[number % 7, 0] for number, _ in rows]
    assert columns["r"].tolist() == [len(text) for _, text in rows]


@settings(max_examples=200)
@given(ROWS, st.integers(0, 8), st.integers(0, 200), st.integers(0, 255), st.integers(0, 130))
def test_template_agrees_with_the_general_parser(rows, index, offset, byte, text_length):
    rows[index - 1] = rows[index - 1][0], b"t" * text_length
    payloads = [bytearray(encode_row(*row)) for row in rows]
    payloads[index][offset % len(payloads[index])] = byte
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parse, "parse_by_template", lambda *_: None)
        expected = parse_payloads(payloads)
    assert parse_payloads(payloads) == expected


@given(
    st.lists(st.lists(st.sampled_from([0, 0, 0, 0, 1, 4, 10]), max_size=60), min_size=1),
    st.booleans(),
)
def test_records_are_split_despite_false_headers(contents, is_nested):
    payloads = [b"\n" + bytes(content) for content in contents]
    payloads += [b"\n" + frame_payloads(payloads[:5]).data.tobytes()] * is_nested
    (block,) = compress_records(frame_payloads(payloads), "none")
    table = BlockTable(*np.array([[0, len(block.data), *block[1:4]]]).T)
    assert decode_records(bytes(block.data), "none", table).get_payloads() == payloads
