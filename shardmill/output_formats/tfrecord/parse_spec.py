"""Generates the Python source of a TensorFlow function that parses a record."""

from collections.abc import Mapping

from shardmill.core.features import Encoding, Feature, get_shape_feature_name
from shardmill.core.image_encoding import IMAGE_ENCODINGS, get_stored_features

LIST_TYPES: dict[Encoding, str] = {
    "raw": "string",
    "bytes_list": "string",
    "float_list": "float32",
    "int64_list": "int64",
}
"""The dtype in which TensorFlow parses each encoding."""
SIGNED = {"uint32": "int32", "uint64": "int64"}
"""What TensorFlow's `decode_raw` must read instead of the types that it lacks."""


def parse_spec(features: Mapping[str, Feature], *, with_shapes: bool) -> str:
    """A function `parse(record)`. Set `with_shapes` if the records have `NAME/shape`."""
    spec, steps = [], []
    for name, feature in get_stored_features(features).items():
        kind, shape = f"tf.{LIST_TYPES[feature.encoding]}", repr(list(feature.shape))
        value = stored = f"example[{name!a}]"
        if feature.encoding == "raw":
            spec.append(f"{name!a}: tf.io.FixedLenFeature([], tf.string)")
            value = f"tf.io.decode_raw({value}, tf.{SIGNED.get(feature.dtype, feature.dtype)})"
            if feature.dtype in SIGNED:
                value = f"tf.bitcast({value}, tf.{feature.dtype})"
        elif feature.varies or 0 in feature.shape:
            spec.append(f"{name!a}: tf.io.VarLenFeature({kind})")
            value += ".values"
        else:
            spec.append(f"{name!a}: tf.io.FixedLenFeature({shape}, {kind})")
        if feature.encoding != "raw" and kind != f"tf.{feature.dtype}":
            value = f"tf.cast({value}, tf.{feature.dtype})"
        if feature.varies and with_shapes:
            key = ascii(get_shape_feature_name(name))
            spec.append(f"{key}: tf.io.FixedLenFeature([{len(feature.shape)}], tf.int64)")
            value = f"tf.reshape({value}, example.pop({key}))"
        elif feature.encoding == "raw" or 0 in feature.shape:
            value = f"tf.reshape({value}, {shape})"
        if value != stored:
            steps.append(f"{stored} = {value}")
        if features[name].encoding in IMAGE_ENCODINGS:
            steps += _format_decoding(stored, features[name])
    lines = ["example = tf.io.parse_single_example(record, {", *(f"    {item}," for item in spec)]
    return "\n    ".join(["def parse(record):", *lines, "})", *steps, "return example"])


def _format_decoding(target: str, feature: Feature) -> list[str]:
    """The lines that replace the image files in the expression `target` with their pixels."""
    dtype = f"tf.{feature.dtype}"
    option = 'dct_method="INTEGER_ACCURATE"' if feature.encoding == "jpeg" else f"dtype={dtype}"
    decode = f"tf.io.decode_{feature.encoding}({{}}, {option})"
    if len(feature.shape) <= 3:
        return [f"{target} = {decode.format(target)}{'[..., 0]' * (len(feature.shape) == 2)}"]
    files = f"tf.reshape({target}, [-1])"
    return [
        f"frames = tf.map_fn(lambda file: {decode.format('file')}, {files}, fn_output_signature={dtype})",
        f"{target} = tf.reshape(frames, tf.concat([tf.shape({target}), tf.shape(frames)[1:]], 0))",
    ]
