import io
import runpy
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

import shardmill as sm
from shardmill.cli.commands import export, report, verify
from shardmill.core.task_context import DEFAULT_CONTEXT
from shardmill.export.serving_steps import plan_serving_steps
from shardmill.output_formats.tfrecord.parse_spec import parse_spec
from tests.reference import convert, read_payloads

EXAMPLES = Path(__file__).parents[2] / "examples"
ENCODINGS = {"photo": "jpeg", "video": "jpeg", "depth": "png", "overlays": "png"}


def create_sample(index):
    random = np.random.default_rng(index)
    return {
        "id": np.array(index),
        "photo": random.integers(256, size=(8, 12, 3), dtype=np.uint8),
        "video": random.integers(256, size=(1 + index % 3, 8 + index % 2, 8, 1), dtype=np.uint8),
        "depth": random.integers(65536, size=(4 + index % 2, 5), dtype=np.uint16),
        "overlays": random.integers(256, size=(2, 4, 4, 4), dtype=np.uint8),
    }


def round_trip_jpeg(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels.squeeze()).save(file, "jpeg", quality=95)
    return np.asarray(Image.open(file)).reshape(pixels.shape)


def assert_samples_match(samples, count):
    by_id = {int(sample["id"]): sample for sample in samples}
    assert sorted(by_id) == list(range(count))
    for index, actual in by_id.items():
        expected = create_sample(index)
        expected["photo"] = round_trip_jpeg(expected["photo"])
        expected["video"] = np.stack(list(map(round_trip_jpeg, expected["video"])))
        for name in ENCODINGS:
            np.testing.assert_array_equal(
                np.asarray(actual[name]), expected[name], name, strict=True
            )


def convert_samples(directory, indices, **keys):
    for index in indices:
        np.savez(directory / f"{index}.npz", **create_sample(index))
    convert(directory / "out", directory / "*.npz", sample="file", encodings=ENCODINGS, **keys)
    return directory / "out"


@pytest.mark.parametrize("file_format", ["tfrecord", "parquet"])
@pytest.mark.parametrize("shuffle", [None, 1])
def test_images_are_appended_read_and_verified(tmp_path, file_format, shuffle):
    keys = {"format": file_format, "shuffle": shuffle}
    convert_samples(tmp_path, range(10), **keys)
    output = convert_samples(tmp_path, [10], append=True, **keys)
    dataset = sm.open(output)
    assert_samples_match(dataset, 11)
    assert_samples_match((dataset[index] for index in range(11)), 11)
    batches = dataset.batches(1, shuffle=0)
    assert_samples_match(({name: batch[name][0] for name in batch} for batch in batches), 11)
    assert verify.main([str(output), "--source"]) == 0
    convert(tmp_path / "copy", output)
    assert_samples_match(sm.open(tmp_path / "copy"), 11)
    if file_format == "parquet":
        row = pq.read_table(output / "train-00001.parquet").to_pylist()[0]
        assert [Image.open(io.BytesIO(file)).format for file in row["video"]] == ["JPEG"] * 2


@pytest.mark.slow
def test_tensorflow_decodes_images(tmp_path):
    import tensorflow as tf
    import tensorflow_datasets as tfds

    output = convert_samples(tmp_path, range(4))
    dataset, namespace = sm.open(output), {"tf": tf}
    exec(parse_spec(dataset.features, with_shapes=True), namespace)
    records = read_payloads(output / "train-00000.tfrecord.gz")
    assert_samples_match(map(namespace["parse"], records), 4)
    for is_native in (False, True):
        assert_samples_match(dataset.tf(native=is_native), 4)
    assert export.main(["tfds", str(output), "--output", str(tmp_path / "tfds")]) == 0
    assert_samples_match(tfds.builder_from_directory(tmp_path / "tfds").as_dataset("train"), 4)


def test_stream_gives_pixels_without_loss(tmp_path):
    pixels, file = create_sample(0)["photo"], io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    np.savez(tmp_path / "a.npz", photo=np.frombuffer(file.getvalue(), np.uint8))
    keys = {"steps": [sm.DecodeImage("photo")], "encodings": {"photo": "jpeg"}}
    (batch,) = sm.stream(sm.Recipe(input=tmp_path / "a.npz", sample="file", **keys)).batches(1)
    np.testing.assert_array_equal(batch["photo"][0], pixels)


def test_unsupported_pixel_type_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", **create_sample(0))
    with pytest.raises(sm.UsageError, match="uint8 with 1 or 3 channels"):
        convert(tmp_path / "out", tmp_path / "a.npz", sample="file", encodings={"depth": "jpeg"})


def test_detection_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "make_detection_data.py"))
    assert sm.convert(EXAMPLES / "detection.yaml", workers=1).manifest.written == 20
    table = pd.read_csv("data/detection/boxes.csv", dtype={"photo": str})
    dataset, labels = sm.open("out/detection", "train"), []
    (batch,) = dataset.batches(32)
    with tarfile.open("data/detection/photos.tar") as archive:
        for index, image in enumerate(batch["image"]):
            stem = Path(dataset.source(index).file).stem
            photo = Image.open(io.BytesIO(archive.extractfile(f"photos/{stem}.jpg").read()))
            resized = ImageOps.pad(photo, (64, 64), Image.Resampling.BILINEAR)
            np.testing.assert_array_equal(image, round_trip_jpeg(np.asarray(resized)))
            rows = table[table["photo"] == stem]
            offset = np.array([0, 1, 0, 1]) * (32 - photo.height / 4)
            expected_boxes = rows[["x0", "y0", "x1", "y1"]].to_numpy() / 2 + offset
            np.testing.assert_array_equal(batch["boxes"][index], expected_boxes)
            labels += (rows["class"] == "red").tolist()
    assert np.concatenate(batch["labels"]).tolist() == labels
    assert report.main(["out/detection"]) == 0
    page = Path("out/detection/report.html").read_text()
    assert "class balance" in page
    assert f"<code>red</code></td><td>{np.mean(labels):.1%}" in page
    with pytest.raises(sm.UsageError, match="cannot apply the steps up to resize"):
        plan_serving_steps(
            "out/detection", dataset.manifest, DEFAULT_CONTEXT, preprocessed_inputs=False
        )
