"""A dataset's steps and normalisation as a tf.Transform `preprocessing_fn`. Imports TensorFlow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, assert_never

import numpy as np
import tensorflow as tf

from shardmill.core.masks import MISSING, PADDING, VALID
from shardmill.dataset.manifest import Manifest
from shardmill.export.raw_features import RawFeatures, list_float64_features, list_large_integers
from shardmill.export.serving_steps import FeatureChain, ServingSteps, ValueStep
from shardmill.loaders.dataset import Dataset
from shardmill.loaders.tensorflow import Tensors
from shardmill.recipe import Recipe
from shardmill.recipe.compiler import compile_recipe
from shardmill.steps import Cast, Reshape, Slice, Transpose
from shardmill.steps.base import SampleRejectedError
from shardmill.steps.normalization import Scaling
from shardmill.verification.replay import load_scaling_steps

_TOLERANCE = 1e-4
"""The maximum error in a normalised value from rounding its input to float32."""


@dataclass(frozen=True)
class ServingTransform:
    """Applies the steps and normalisation of a conversion: in float64, with a single rounding."""

    inputs: RawFeatures
    outputs: RawFeatures
    steps: ServingSteps
    scalings: dict[str, Scaling]

    @classmethod
    def from_dataset(
        cls, directory: str, manifest: Manifest, steps: ServingSteps, raw: RawFeatures | None = None
    ) -> Self:
        """`raw` gives the outputs: by default the dataset's features, with normalised ones as float32."""
        job = compile_recipe(Recipe(normalize=manifest.recipe.get("normalize", {})))
        scalings = {step.feature: step for step in load_scaling_steps(directory, manifest, job)}
        splits = manifest.splits
        largest_split = Dataset(directory, manifest, max(splits, key=splits.__getitem__))
        exact_outputs = set(list_float64_features(largest_split)) - scalings.keys()
        doubles = {name: chain for name, chain in steps.chains.items() if _keeps_float64(chain)}
        exact_names = set(list_large_integers(largest_split, doubles.keys() - scalings.keys()))
        exact_names |= exact_outputs | {name for name in scalings if _needs_float64(scalings[name])}
        exact_inputs = [chain.input_name for name, chain in doubles.items() if name in exact_names]
        inputs = RawFeatures.from_fields(steps.input_fields, exact_inputs)
        outputs = raw or RawFeatures.from_fields(manifest.features, exact_outputs)
        return cls(inputs, outputs, steps, scalings)

    @property
    def is_identity(self) -> bool:
        chains = self.steps.chains.items()
        return not self.scalings and not any(c.steps or c.input_name != name for name, c in chains)

    def describe_inputs(self) -> list[str]:
        """The lines of a summary: each input, and then what the transform does not apply."""
        origin = " the features as they are read from the source files"
        lines = ["It takes:" if self.steps.skips_steps else f"It takes{origin}:"]
        chains = {chain.input_name: (name, chain) for name, chain in self.steps.chains.items()}
        for name, field in self.inputs.tensor_fields.items():
            details = [str(field)]
            if name in self.inputs.as_bytes:
                details.append(f"the little-endian bytes of {self.inputs.fields[name]}")
            if name in chains:
                output_name, chain = chains[name]
                details += [type(step).__name__.lower() for step in chain.steps]
                details += ["normalised"] if output_name in self.scalings else []
                details += [f"renamed to '{output_name}'"] if output_name != name else []
            lines.append(f"  {name}: {', '.join(details)}")
        return [*lines, *(f"  Note: {note}" for note in self.steps.notes)]

    def __call__(self, inputs: Tensors) -> Tensors:
        outputs: Tensors = {}
        for name, chain in self.steps.chains.items():
            values, shapes = decoded = self.inputs.decode_input(inputs, chain.input_name)
            if chain.steps:
                values, shapes = _apply_chain(chain, values, shapes)
            if name in self.scalings:
                values = _apply_scaling(self.scalings[name], values, shapes)
                if chain.extent_name or chain.fill_value is not None:
                    extents = inputs[chain.extent_name] if chain.extent_name else None
                    values = _apply_mask(chain, values, *decoded, extents)
            outputs |= self.outputs.encode_output(name, values, shapes)
        return outputs


def _keeps_float64(chain: FeatureChain) -> bool:
    """Whether the input is float64, and no step rounds it to a narrower float."""
    casts = {step.dtype for step in chain.steps if isinstance(step, Cast)}
    return chain.input_field.dtype == "float64" and casts.isdisjoint(["float16", "float32"])


def _needs_float64(scaling: Scaling) -> bool:
    scale, limits = 1.0 if scaling.scale is None else scaling.scale, np.finfo(np.float32)
    error = np.maximum(np.abs(scaling.shift) * float(limits.eps), float(limits.tiny)) / scale
    return bool(np.any(error > _TOLERANCE) or np.any(scale > _TOLERANCE * float(limits.max)))


def _apply_chain(chain: FeatureChain, values: Any, shapes: Any) -> tuple[Any, Any]:
    """Applies the steps to a batch, and returns the new `values` and `shapes`.

    If a field varies, `values` is a ragged list of flat samples and `shapes` has a row for each.
    Otherwise `values` is dense and `shapes` is None.
    """
    output = chain.output_field
    if not chain.input_field.varies:
        values = _apply_steps(chain.steps, values)
        if not output.varies:
            return tf.ensure_shape(values, (None, *output.shape)), None
        count, *sizes = tf.unstack(tf.shape(values, tf.int64))
        lengths = tf.fill([count], tf.reduce_prod(sizes))
        flat = tf.RaggedTensor.from_row_lengths(tf.reshape(values, [-1]), lengths)
        return flat, tf.tile([sizes], [count, 1])
    if all(isinstance(step, Cast) for step in chain.steps) and output.varies:
        return values.with_flat_values(_apply_steps(chain.steps, values.flat_values)), shapes

    def apply_to_sample(index: Any) -> tuple[Any, Any]:
        flat = values.flat_values[values.row_splits[index] : values.row_splits[index + 1]]
        sample = tf.ensure_shape(tf.reshape(flat, shapes[index]), chain.input_field.shape)
        result = tf.ensure_shape(_apply_steps(chain.steps, sample[None])[0], output.shape)
        return tf.reshape(result, [-1]) if output.varies else result, tf.shape(result, tf.int64)

    casts = [step.dtype for step in chain.steps if isinstance(step, Cast)]
    dtype = tf.as_dtype(casts[-1]) if casts else values.dtype
    ragged_spec = tf.RaggedTensorSpec([None], dtype, ragged_rank=0)
    values_spec = ragged_spec if output.varies else tf.TensorSpec(output.shape, dtype)
    signature = values_spec, tf.TensorSpec([len(output.shape)], tf.int64)
    indices = tf.range(_count_samples(chain, values, shapes))
    results, result_shapes = tf.map_fn(apply_to_sample, indices, fn_output_signature=signature)
    return results, result_shapes if output.varies else None


def _compute_coordinates(values: Any, shapes: Any) -> list[Any]:
    """For each axis of a sample, the index along it of each of the flat `values`."""
    position, coordinates = tf.ragged.range(values.row_lengths()).flat_values, []
    for axis in reversed(range(shapes.shape[1])):
        size = tf.gather(shapes[:, axis], values.value_rowids())
        coordinates.append(position % size)
        position //= size
    return coordinates[::-1]


def _count_samples(chain: FeatureChain, values: Any, shapes: Any) -> Any:
    """0 for the zeros that tf.Transform passes for an omitted input, if the steps fail on those."""
    count, flat = values.nrows(), values.flat_values
    for size in (0, 1):
        if not _accepts_shape(chain, (size,) * len(chain.input_field.shape)):
            is_zero = tf.reduce_all(tf.equal(flat, tf.zeros_like(flat)))
            is_omitted = is_zero & tf.reduce_all(tf.equal(shapes, size))
            count = tf.where(is_omitted, tf.zeros_like(count), count)
    return count


def _accepts_shape(chain: FeatureChain, shape: tuple[int, ...]) -> bool:
    values = np.empty((0, *shape), bool)
    try:
        for step in chain.steps:
            values = step.transform_values(values)
    except SampleRejectedError:
        return False
    expected = tf.TensorShape([*chain.input_field.shape, *chain.output_field.shape])
    return bool(expected.is_compatible_with([*shape, *values.shape[1:]]))


def _apply_steps(steps: Sequence[ValueStep], values: Any) -> Any:
    for step in steps:
        match step:
            case Slice():
                values = step.transform_values(values)  # Tensors are indexed like numpy arrays.
            case Transpose(axes=axes):
                values = tf.transpose(values, [0, *(axis % len(axes) + 1 for axis in axes)])
            case Reshape():
                shape = step.shape
                # An empty batch would leave a size of -1 ambiguous.
                if values.shape[1:].is_fully_defined():
                    shape = step.transform_values(np.empty((0, *values.shape[1:]), bool)).shape[1:]
                values = tf.reshape(values, [tf.shape(values)[0], *shape])
            case Cast():
                values = _apply_cast(step, values)
            case _:
                assert_never(step)
    return values


def _apply_cast(step: Cast, values: Any) -> Any:
    """Fails a request with a value that an integer dtype cannot hold, where a cast would wrap."""
    dtype = tf.as_dtype(step.dtype)
    result = tf.cast(values, dtype)
    if dtype.is_floating or dtype.is_complex:
        return result
    is_exact = tf.equal(tf.cast(result, values.dtype), values)
    if not (dtype.is_bool or values.dtype.is_bool):
        is_exact &= tf.equal(tf.cast(result, tf.float32) < 0, tf.cast(values, tf.float32) < 0)
    message = f"Feature {step.feature} has a value that {step.dtype} cannot hold"
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(is_exact), [message])]):
        return tf.identity(result)


def _apply_scaling(scaling: Scaling, values: Any, shapes: Any) -> Any:
    divisor = 1.0 if scaling.scale is None else scaling.scale
    shift, scale = np.broadcast_arrays(scaling.shift, divisor)
    if shapes is not None:
        # For each of the flat values, its index in the tables, which broadcast to a sample.
        indices = tf.zeros_like(values.flat_values, tf.int64)
        for size, position in zip(shift.shape, _compute_coordinates(values, shapes), strict=True):
            if size > 1:
                indices = indices * size + position
        shift, scale = (tf.gather(table.ravel(), indices) for table in (shift, scale))
    flat = values if shapes is None else values.flat_values
    result = tf.cast((tf.cast(flat, tf.float64) - shift) / scale, scaling.dtype)
    return result if shapes is None else values.with_flat_values(result)


def _apply_mask(chain: FeatureChain, result: Any, values: Any, shapes: Any, extents: Any) -> Any:
    """Sets the padding in `result` to zero and missing elements to NaN, from the input `values`."""
    elements = values if shapes is None else values.flat_values
    mask = tf.fill(tf.shape(elements), int(VALID))
    if chain.fill_value is not None:
        fill_value = np.array(chain.fill_value).astype(elements.dtype.as_numpy_dtype)
        mask = tf.where(tf.equal(elements, fill_value), int(MISSING), mask)
    if extents is not None:
        mask = tf.where(_find_padding(values, shapes, extents), int(PADDING), mask)
    if shapes is not None:
        mask = values.with_flat_values(mask)
    indexing_steps = tuple(step for step in chain.steps if not isinstance(step, Cast))
    if indexing_steps or (shapes is not None) != chain.output_field.varies:
        mask, _ = _apply_chain(replace(chain, steps=indexing_steps), mask, shapes)
    is_ragged = isinstance(result, tf.RaggedTensor)
    flat, codes = (result.flat_values, mask.flat_values) if is_ragged else (result, mask)
    flat = tf.where(codes == int(MISSING), tf.constant(np.nan, flat.dtype), flat)
    flat = tf.where(codes == int(PADDING), tf.zeros([], flat.dtype), flat)
    return result.with_flat_values(flat) if is_ragged else flat


def _find_padding(values: Any, shapes: Any, extents: Any) -> Any:
    """Whether each element lies beyond its tile's extent. The result broadcasts to the elements."""
    is_padding, extents = tf.constant(False), tf.cast(extents, tf.int64)
    for axis in range(extents.shape[1]):
        if shapes is None:
            trailing = [1] * (values.shape.rank - axis - 2)
            indices = tf.reshape(tf.range(values.shape[axis + 1], dtype=tf.int64), [-1, *trailing])
            limits = tf.reshape(extents[:, axis], [-1, *[1] * (values.shape.rank - 1)])
        else:
            indices = _compute_coordinates(values, shapes)[axis]
            limits = tf.gather(extents[:, axis], values.value_rowids())
        is_padding |= indices >= limits
    return is_padding
