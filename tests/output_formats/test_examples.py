"""The encoder and the parser, each compared with protobuf."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from shardmill.core.errors import Invalid
from shardmill.core.features import Feature, Field, stack_samples, take_samples
from shardmill.output_formats.examples import ExampleSink
from shardmill.output_formats.tfrecord.encode import encode_examples
from shardmill.output_formats.tfrecord.framing import RecordError, frame_payloads
from shardmill.output_formats.tfrecord.parse import parse_examples

NUMERIC_DTYPES = ["bool", "int8", "int32", "int64", "uint8", "uint16", "float16", "float32"]
DTYPE_ENCODINGS = [
    *((dtype, "raw") for dtype in [*NUMERIC_DTYPES, "uint64", "float64", "complex64"]),
    *((dtype, "int64_list") for dtype in NUMERIC_DTYPES[:6]),
    *((dtype, "float_list") for dtype in ["uint8", "float16", "float32"]),
    *[("string", "bytes_list"), ("int64", "int64_list")] * 3,
]


@st.composite
def draw_batches(draw):
    count = draw(st.sampled_from([1, 2, 3, 11]))
    arrays, features = {}, {}
    for name in draw(st.sets(st.text(max_size=4) | st.just("n" * 130), min_size=1, max_size=3)):
        dtype, encoding = draw(st.sampled_from(DTYPE_ENCODINGS))
        shape = tuple(draw(st.lists(st.sampled_from([None, 0, 1, 2, 9]), max_size=2)))
        features[name] = feature = Feature(dtype, shape, encoding)
        shapes = st.tuples(*(st.integers(0, 3) if n is None else st.just(n) for n in shape))
        elements = st.binary(max_size=3) | st.just(b"x" * 200) if dtype == "string" else None
        if dtype.startswith("float"):
            elements = {"allow_nan": False}
        item = hnp.arrays(feature.numpy_dtype, shapes, elements=elements)
        arrays[name] = stack_samples([draw(item) for _ in range(count)])
    return arrays, features


def build_protobuf_examples(example_class, arrays, features):
    examples = []
    for index in range(len(next(iter(arrays.values())))):
        example = example_class()
        for name, feature in features.items():
            sample = take_samples(arrays[name], slice(index, index + 1))[0]
            sample = np.asarray(sample, feature.numpy_dtype)
            kind = "bytes_list" if feature.encoding == "raw" else feature.encoding
            values = [sample.tobytes()] if feature.encoding == "raw" else sample.ravel().tolist()
            stored = getattr(example.features.feature[name], kind)
            stored.SetInParent()
            stored.value.extend(map(int, values) if kind == "int64_list" else values)
            if feature.varies:
                example.features.feature[f"{name}/shape"].int64_list.value.extend(sample.shape)
        examples.append(example)
    return examples


def assert_columns_equal(columns, arrays, features):
    assert list(columns) == list(features)
    for name, feature in features.items():
        assert isinstance(columns[name], list) == feature.varies
        for actual, expected in zip(columns[name], arrays[name], strict=True):
            if feature.dtype != "string" or feature.shape:
                np.testing.assert_array_equal(actual, expected, strict=True)
            else:
                assert actual == expected


@settings(max_examples=120)
@given(draw_batches())
def test_encoder_matches_protobuf(example_class, frame_reference, batch):
    records = encode_examples(*batch)
    payloads = records.get_payloads()
    expected = build_protobuf_examples(example_class, *batch)
    assert [example_class.FromString(payload) for payload in payloads] == expected
    assert [len(payload) for payload in payloads] == [item.ByteSize() for item in expected]
    assert records.data.tobytes() == frame_reference(payloads)


@given(draw_batches())
def test_padded_records_match_protobuf(example_class, frame_reference, batch):
    records = encode_examples(*batch, pad_varints=True)
    payloads = records.get_payloads()
    expected = build_protobuf_examples(example_class, *batch)
    assert [example_class.FromString(payload) for payload in payloads] == expected
    assert records.data.tobytes() == frame_reference(payloads)
    assert_columns_equal(parse_examples(records, batch[1]), *batch)
    canonical = ExampleSink().canonicalize_records(records, batch[1])
    assert canonical.get_payloads() == encode_examples(*batch).get_payloads()


@pytest.mark.parametrize("largest", [*(2 ** (7 * width) - 1 for width in range(1, 10)), -1])
@pytest.mark.parametrize("strings", [[b"abc"], [b"", b"a\0", b"b" * 200]])
def test_padding_leaves_one_size_for_each_string_length(
    example_class, frame_reference, largest, strings
):
    rng = np.random.default_rng(0)
    labels = np.int64(largest) >> rng.integers(0, 64, 1000) & rng.integers(-(2**63), 2**63, 1000)
    labels[0] = largest
    arrays = {"a": labels, "s": rng.choice(np.array(strings, object), 1000), "x": rng.random(1000)}
    features = {name: Feature.from_field(Field.from_column(c)) for name, c in arrays.items()}
    records = encode_examples(arrays, features, pad_varints=True)
    payloads = records.get_payloads()
    assert len(set(map(len, payloads))) == len(strings)
    expected = build_protobuf_examples(example_class, arrays, features)
    assert [example_class.FromString(payload) for payload in payloads] == expected
    assert records.data.tobytes() == frame_reference(payloads)


@pytest.mark.parametrize(("common", "outlier", "size_count"), [(5, -1, 2), (300, 5, 1)])
def test_long_list_is_padded_only_if_that_adds_little(common, outlier, size_count):
    tokens = np.full((10, 100), common)
    tokens[3, 7] = outlier
    features = {"tokens": Feature("int64", (100,), "int64_list")}
    records = encode_examples({"tokens": tokens}, features, pad_varints=True)
    assert len(set(map(len, records.get_payloads()))) == size_count


@given(draw_batches())
def test_encoding_is_independent_of_batching(batch):
    arrays, features = batch
    batch_payloads = encode_examples(arrays, features).get_payloads()
    reversed_features = dict(reversed(features.items()))
    for index, payload in enumerate(batch_payloads):
        single_sample = {
            name: take_samples(column, slice(index, index + 1)) for name, column in arrays.items()
        }
        assert encode_examples(single_sample, reversed_features).get_payloads() == [payload]


@settings(max_examples=120)
@given(draw_batches(), st.booleans())
def test_parser_reads_protobuf_output(example_class, unpacked_example_class, batch, packed):
    examples = build_protobuf_examples(example_class if packed else unpacked_example_class, *batch)
    records = frame_payloads([example.SerializeToString() for example in examples])
    assert_columns_equal(parse_examples(records, batch[1]), *batch)


@pytest.mark.parametrize(
    "view",
    [
        lambda r: np.moveaxis(r.random((1, 20, 20, 20, 64), "f4"), -1, 1),
        lambda r: np.moveaxis(r.random((2, 70, 40, 40), "f4"), 1, -1),
        lambda r: r.integers(0, 255, (50, 64, 64, 3), "u1").transpose(0, 3, 1, 2),
        lambda r: r.integers(0, 255, (50, 3, 64, 64), "u1").transpose(0, 2, 3, 1),
        lambda r: np.asfortranarray(r.random((300, 500)))[::-1, ::2],
        lambda r: np.broadcast_to(r.random((300, 1, 1)), (300, 30, 5)),
    ],
)
@pytest.mark.parametrize("labels", [1, 1000])
def test_strided_views(example_class, view, labels):
    column = view(np.random.default_rng(0))
    arrays = {"x": column, "label": np.arange(len(column)) % 2 * labels}
    features = {
        name: Feature.from_field(Field.from_column(values)) for name, values in arrays.items()
    }
    records = encode_examples(arrays, features)
    actual = [example_class.FromString(payload) for payload in records.get_payloads()]
    assert actual == build_protobuf_examples(example_class, arrays, features)
    assert_columns_equal(parse_examples(records, features), arrays, features)


def test_parser_accepts_any_feature_order(example_class):
    def encode_entry(name, value):
        example = example_class()
        example.features.feature[name].int64_list.value.append(value)
        return example.SerializeToString()

    # Concatenated messages merge.
    pairs = [(encode_entry("a", i), encode_entry("b", -i)) for i in range(20)]
    records = frame_payloads([b + a if i % 3 else a + b for i, (a, b) in enumerate(pairs)])
    columns = parse_examples(records, dict.fromkeys("ab", Feature("int64", (), "int64_list")))
    assert columns["a"].tolist() == list(range(20)) == (-columns["b"]).tolist()


def test_single_varying_axis_needs_no_shape_feature():
    rows = [np.ones((n, 2), "f4") for n in (3, 0, 1)]
    payloads = [
        encode_examples(
            {"x": row[None]}, {"x": Feature("float32", row.shape, "raw")}
        ).get_payloads()[0]
        for row in rows
    ]
    features = {"x": Feature("float32", (None, 2), "raw")}
    assert_columns_equal(parse_examples(frame_payloads(payloads), features), {"x": rows}, features)


@pytest.mark.parametrize(
    ("mismatched", "message"),
    [
        ({"x": np.zeros((1, 4), "f4")}, "record 12 has 4 values of 'x'"),
        ({"x": np.zeros((1,), "i8")}, "record 12 holds int64_list as 'x', and float_list was"),
        ({"y": np.zeros((1, 3), "f4")}, "record 12 holds nothing as 'x'"),
        (None, "record 12 is not a tf.train.Example"),
    ],
)
def test_schema_mismatch_reports_record_index(mismatched, message):
    def encode_payloads(arrays):
        features = {
            name: Feature.from_field(Field.from_column(column)) for name, column in arrays.items()
        }
        return encode_examples(arrays, features).get_payloads()

    valid_payloads = encode_payloads({"x": np.ones((12, 3), "f4")})
    records = frame_payloads(
        [
            *valid_payloads,
            *(encode_payloads(mismatched) if mismatched else [b"plain text"]),
            *valid_payloads,
        ]
    )
    with pytest.raises(RecordError, match=message):
        parse_examples(records, {"x": Feature("float32", (3,), "float_list")})


@settings(max_examples=150)
@given(draw_batches(), st.data())
def test_corrupt_payload_raises_only_record_error(batch, data):
    payloads = encode_examples(*batch).get_payloads()
    corrupt_index = data.draw(st.integers(0, len(payloads) - 1))
    changed = bytearray(payloads[corrupt_index])
    changed[data.draw(st.integers(0, len(changed) - 1))] = data.draw(st.integers(0, 255))
    payloads[corrupt_index] = bytes(changed)
    with contextlib.suppress(RecordError):
        columns = parse_examples(frame_payloads(payloads), batch[1])
        assert {len(column) for column in columns.values()} == {len(payloads)}


def test_sample_over_2_gib_is_rejected_before_copy():
    huge = np.broadcast_to(np.uint8(0), (1, 2**31))
    with pytest.raises(Invalid, match="at most 2 GiB"):
        encode_examples({"x": huge}, {"x": Feature.from_field(Field.from_column(huge))})


def test_feature_name_clash_with_shape_is_rejected():
    arrays = {"x": [np.ones(1), np.ones(2)], "x/shape": np.ones(2)}
    features = {
        name: Feature.from_field(Field.from_column(column)) for name, column in arrays.items()
    }
    with pytest.raises(Invalid, match="x/shape"):
        encode_examples(arrays, features)
