"""PTransforms: `Convert` is a whole conversion, and the others compose into pipelines of your own."""

from shardmill.runners.beam_import import import_beam
from shardmill.transforms.convert import Convert
from shardmill.transforms.normalize import ComputeStatistics, Normalize, StatisticsFn
from shardmill.transforms.samples import ApplySteps, FilterSamples, ReadSamples
from shardmill.transforms.tfrecords import EncodeExamples, WriteToTFRecord

import_beam()

__all__ = [
    "ApplySteps",
    "ComputeStatistics",
    "Convert",
    "EncodeExamples",
    "FilterSamples",
    "Normalize",
    "ReadSamples",
    "StatisticsFn",
    "WriteToTFRecord",
]
