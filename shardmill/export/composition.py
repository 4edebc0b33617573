"""Puts a dataset's steps and normalisation in front of a `transform_fn`. Imports TensorFlow."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf
import tensorflow_transform as tft

from shardmill.export.tft import ServingTransform
from shardmill.loaders.tensorflow import Tensors


@dataclass(frozen=True)
class ComposedTransform:
    """A `preprocessing_fn` that applies `first`, then the `transform_fn` in a local `directory`."""

    first: ServingTransform
    directory: str

    def __call__(self, inputs: Tensors) -> Tensors:
        path = tft.TFTransformOutput(self.directory).transform_savedmodel_dir
        with tf.init_scope():
            model = tft.make_and_track_object(lambda: tf.saved_model.load(path), "preprocessing")
        outputs: Tensors = _inline_function(model.transform_fn, self.first(inputs))
        return outputs


def _inline_function(function: Any, inputs: Tensors) -> Any:
    """Copies the ops of a loaded function into the current graph.

    After a call, each output would depend on all inputs, and a request could not omit its label.
    """
    (concrete,) = getattr(function, "concrete_functions", [function])
    arguments = [*tf.nest.flatten(inputs, expand_composites=True), *concrete.captured_inputs]
    results = tf.graph_util.import_graph_def(
        concrete.graph.as_graph_def(),
        input_map={
            placeholder.name: tf.identity(argument)
            for placeholder, argument in zip(concrete.inputs, arguments, strict=True)
        },
        return_elements=[output.name for output in concrete.outputs],
    )
    for result, output in zip(results, concrete.outputs, strict=True):
        result.set_shape(output.shape)
    return tf.nest.pack_sequence_as(concrete.structured_outputs, results, expand_composites=True)
