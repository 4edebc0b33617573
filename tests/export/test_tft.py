import numpy as np
import pytest

import shardmill
from shardmill.cli.commands import export
from shardmill.core.errors import UsageError
from shardmill.core.tuning import TUNING

pytestmark = [pytest.mark.slow, pytest.mark.tft]


def make_sample(seed):
    random = np.random.default_rng(seed)
    return {
        "image": random.integers(0, 256, (4, 4, 3), "u1"),
        "row": np.array([random.normal(5, 3), 7], "f4"),
        "double": random.normal(3, 2, 2),
        "time": np.float64(1e12 + seed),
        "photo": random.integers(0, 256, (2, seed % 3 + 1, 3), "u1"),
        "trace": random.random(seed % 4).astype("f4"),
        "label": np.int64(seed),
    }


def test_serving_matches_training(convert_samples, tmp_path):
    import tensorflow as tf
    import tensorflow_transform as tft

    samples = list(map(make_sample, range(10)))
    normalize = {
        "image": {"axis": -1},
        "row": {"per_element": True},
        "double": "minmax",
        "time": "zscore",
        "photo": {"axis": (0, 2)},
        "trace": "center",
    }
    directory = convert_samples(samples, normalize=normalize)
    assert export.main(["tft", str(directory), "--output", str(tmp_path)]) == 0

    output = tft.TFTransformOutput(str(tmp_path))
    requests = []
    for sample in samples:
        features = tf.train.Features()
        for name, value in (sample | {"photo/shape": np.array(sample["photo"].shape)}).items():
            if name == "time":  # float32 cannot tell these apart.
                features.feature[name].bytes_list.value.append(value.tobytes())
            else:
                kind = "float_list" if value.dtype.kind == "f" else "int64_list"
                getattr(features.feature[name], kind).value.extend(value.ravel().tolist())
        requests.append(tf.train.Example(features=features).SerializeToString())
    served = output.transform_raw_features(tf.io.parse_example(requests, output.raw_feature_spec()))
    for index, trained in enumerate(shardmill.open(directory)):
        for name, value in trained.items():
            tolerance = 1e-6 if value.dtype == np.float64 else 0
            actual = served[name][index].numpy().reshape(value.shape)
            np.testing.assert_allclose(actual, value, 0, tolerance, err_msg=name)


def test_identity_transform_is_rejected(convert_samples, tmp_path):
    with pytest.raises(UsageError, match="was not normalised"):
        export.main(["tft", str(convert_samples([make_sample(1)])), "--output", str(tmp_path)])


def test_timestamps_keep_precision_beside_large_samples(convert_samples, tmp_path, monkeypatch):
    import tensorflow as tf
    import tensorflow_transform as tft

    monkeypatch.setattr(TUNING, "shuffle_window_bytes", 1)
    monkeypatch.setattr(TUNING, "read_chunk_bytes", 1)  # So each chunk is one record.
    samples = [{"t": np.float64(1.7e9 + n), "x": np.full(20_000, n, "f4")} for n in range(5)]
    directory = convert_samples(samples, normalize="x")
    assert export.main(["tft", str(directory), "--output", str(tmp_path)]) == 0
    request = {"t": tf.constant([samples[1]["t"].tobytes()]), "x": tf.zeros((1, 20_000))}
    served = tft.TFTransformOutput(str(tmp_path)).transform_raw_features(request)
    assert np.frombuffer(served["t"].numpy()[0]) == 1.7e9 + 1
