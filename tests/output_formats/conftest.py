import struct

import google_crc32c
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

EXAMPLE_PROTO = """
name: "example.proto" syntax: "proto3"
message_type { name: "BytesList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "FloatList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT
          options { packed: PACKED } } }
message_type { name: "Int64List"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64
          options { packed: PACKED } } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: "BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: "FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: "Int64List" oneof_index: 0 } }
message_type { name: "Features"
  nested_type { name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "Feature" } }
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "FeatureEntry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


def _example_class(packed):
    pool = descriptor_pool.DescriptorPool()
    text = EXAMPLE_PROTO.replace("PACKED", packed)
    pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


@pytest.fixture(scope="session")
def example_class():
    """Protobuf's own `Example`, without the seconds that importing TensorFlow takes."""
    return _example_class("true")


@pytest.fixture(scope="session")
def unpacked_example_class():
    return _example_class("false")


@pytest.fixture(scope="session")
def frame_reference():
    """Frames payloads as the TFRecord specification says, one at a time."""

    def compute_checksum(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32)

    def frame_payload(payload, length=None):
        packed = struct.pack("<Q", len(payload) if length is None else length)
        return packed + compute_checksum(packed) + payload + compute_checksum(payload)

    return lambda payloads, length=None: b"".join(
        frame_payload(payload, length) for payload in payloads
    )
