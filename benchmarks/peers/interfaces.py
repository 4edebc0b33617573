"""shardmill through Python and through its PTransforms: interfaces.py MODE GLOB OUTPUT."""

import sys

import shardmill

mode, pattern, output = sys.argv[1:]

if mode == "python":
    shardmill.convert(shardmill.Recipe(input=pattern, output=output, sample="row"))
elif mode == "step":
    import numpy as np

    step = shardmill.Map(lambda sample: sample | {"x": np.sort(sample["x"])})
    shardmill.convert(shardmill.Recipe(input=pattern, output=output, sample="row", steps=[step]))
else:
    import apache_beam as beam

    from shardmill import transforms

    with beam.Pipeline("FnApiRunner") as pipeline:
        _ = (
            pipeline
            | transforms.ReadSamples(pattern, sample="row")
            | transforms.EncodeExamples()
            | transforms.WriteToTFRecord(f"{output}/train", file_name_suffix=".gz")
        )
