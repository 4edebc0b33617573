import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.output_formats.tfrecord.framing import (
    RecordError,
    Records,
    frame_payloads,
    unframe_records,
)

payload_lists = st.lists(st.binary(max_size=9), max_size=80) | st.builds(
    lambda size, count: [bytes([i]) * size for i in range(count)],
    st.sampled_from([0, 5, 2000]),
    st.integers(0, 99),
)


@given(payload_lists)
def test_frames_follow_the_specification(frame_reference, payloads):
    assert frame_payloads(payloads).data.tobytes() == frame_reference(payloads)
    assert unframe_records(frame_reference(payloads)).get_payloads() == payloads


@given(payload_lists, st.data())
def test_take_and_concatenate(frame_reference, payloads, data):
    records = frame_payloads(payloads)
    part = data.draw(st.slices(len(payloads)))
    indices = data.draw(st.lists(st.sampled_from(range(len(payloads))))) if payloads else []
    concatenated = Records.concatenate_all(
        [records.take(part), records.take(np.array(indices, np.int64))]
    )
    expected = payloads[part] + [payloads[index] for index in indices]
    assert concatenated.get_payloads() == expected
    assert concatenated.data.tobytes() == frame_reference(expected)


@pytest.mark.parametrize("payloads", [[b"ab", b"cd", b"ef"], [b"abc", b"", b"defgh"]])
def test_bit_flip_and_truncation_report_record_index(frame_reference, payloads):
    data = frame_reference(payloads)
    record_indices = [
        index for index, payload in enumerate(payloads) for _ in range(len(payload) + 16)
    ]
    for offset, record_index in enumerate(record_indices):
        for bit in range(8):
            flipped = bytearray(data)
            flipped[offset] ^= 1 << bit
            with pytest.raises(RecordError, match=f"record {record_index} is damaged"):
                unframe_records(flipped)
        if offset and record_indices[offset - 1] == record_index:
            with pytest.raises(RecordError, match=f"record {record_index} is cut off"):
                unframe_records(data[:offset])
