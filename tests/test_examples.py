import io
import runpy
import sys
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import netcdf_file

import shardmill as sm
from tests.reference import read_column, read_payloads

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def generate_example_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "make_data.py"))


def convert_example(name):
    return sm.convert(EXAMPLES / name, workers=1).manifest


def test_events():
    assert convert_example("events.yaml").filtered == {"energy not finite": 15}
    np.testing.assert_allclose(
        read_column("out/events", "energy", "train").std(axis=0), 1, rtol=1e-5
    )


def test_scans():
    assert convert_example("scans.yaml").written == 24
    train = read_column("out/scans", "scan", "train")
    assert (train.shape[1:], train.min(), train.max()) == ((3, 24, 24), 0, 1)
    assert not set(read_column("out/scans", "subject", "train")) & set(
        read_column("out/scans", "subject", "test")
    )


def test_photos():
    convert_example("photos.yaml")
    files = {
        path.read_bytes(): int(path.parent.name == "dog")
        for path in Path("data/photos").glob("*/*")
    }
    assert {
        bytes(np.asarray(s["image"]).item()): int(s["label"]) for s in sm.open("out/photos")
    } == files


def test_waveforms():
    assert convert_example("waveforms.yaml").filtered == {"duplicate": 10}
    table = pd.read_csv("data/waveforms.csv", dtype={"trace_name": str}).set_index("trace_name")
    with h5py.File("data/waveforms.h5") as file:
        names = {file["traces"][name][()].tobytes(): name for name in reversed(file["traces"])}
    stations = []
    for split in ("train", "test"):
        (batch,) = sm.open("out/waveforms", split).batches(64)
        expected = table.loc[[names.pop(waveform.tobytes()) for waveform in batch["waveform"]]]
        assert batch["magnitude"].tolist() == expected["magnitude"].tolist()
        assert batch["label"].tolist() == (expected["category"] == "noise").tolist()
        stations.append(set(expected["station"]))
    assert not names
    assert (len(stations[0]), len(stations[1]), stations[0] & stations[1]) == (8, 2, set())


def test_episodes():
    assert convert_example("episodes.yaml").written == sum(range(20, 28))
    files = [h5py.File(f"data/episodes/episode{episode}.h5") for episode in range(8)]
    train, test = (set(read_column("out/episodes", "state", s)[:, 0]) for s in ("train", "test"))
    assert test
    assert not train & test
    actions = np.concatenate([files[episode]["action"] for episode in train])
    low, high = np.quantile(actions, [0.01, 0.99], axis=0)
    (batch,) = sm.open("out/episodes", "test").batches(256)
    for index, (episode, step) in enumerate(batch["state"]):
        actions, rows = files[episode]["action"][()], np.arange(step, step + 16)
        expected = 2 * (actions.take(rows, axis=0, mode="clip") - low) / (high - low) - 1
        np.testing.assert_allclose(batch["action"][index], expected)
        assert np.array_equal(batch["action/mask"][index], rows < len(actions))
        frame = Image.open(io.BytesIO(files[episode]["camera"][step]))
        assert np.array_equal(batch["camera"][index], frame)


def test_weather():
    assert convert_example("weather.yaml").filtered == {"crosses a split": 2}
    paths = sorted(Path("data/weather").glob("*.nc"))
    values = np.concatenate([netcdf_file(p, mmap=False).variables["temperature"][:] for p in paths])
    train, axes = values[: 61 + 365].astype(float), (0, 2, 3)
    values = (values - train.mean(axes, keepdims=True)) / train.std(axes, keepdims=True)
    for split, expected in (("train", values[: len(train)]), ("test", values[len(train) :])):
        (batch,) = sm.open("out/weather", split).batches(512)
        inputs = np.stack([expected[:-2], expected[1:-1]], axis=1)
        np.testing.assert_allclose(batch["temperature"], inputs, atol=1e-5)
        np.testing.assert_allclose(batch["target"], expected[2:, None], atol=1e-5)
        assert (batch["latitude"] == [40, 50, 60]).all()


def test_patches():
    assert convert_example("patches.yaml").written == 20 + 11
    patients = []
    for fold in range(5):
        (batch,) = sm.open("out/patches", f"fold{fold}").batches(64)
        scans = [int(scan) for scan in batch["scan"]]
        for scan, offsets, patch in zip(scans, batch["offsets"], batch["image"], strict=True):
            volume = nibabel.load(f"data/mri/images/{scan:03d}.nii.gz").get_fdata()
            assert np.array_equal(patch, volume[tuple(map(slice, offsets, offsets + 8))])
        assert batch["label"].tolist() == [scan >= 10 for scan in scans]
        assert set(batch["label"]) == {0, 1}
        patients += set(batch["patient"])
    assert len(patients) == len(set(patients)) == 10


def assert_robomimic_windows(path):
    sm.convert(EXAMPLES / "robomimic.yaml", input=str(path), workers=1)
    with h5py.File(path) as file:
        for split in ("train", "valid"):
            listed = set(file["data"]) & set(file["mask"][split].asstr()[()])
            names = sorted(listed, key=lambda name: int(name[5:]))
            episodes = [file["data"][name]["actions"][()] for name in names]
            padded = [np.pad(actions, ((0, 15), (0, 0)), "edge") for actions in episodes]
            expected = [rows[t : t + 16] for rows in padded for t in range(len(rows) - 15)]
            (batch,) = sm.open("out/robomimic", split).batches(len(expected) + 1)
            assert np.array_equal(batch["actions"], expected)


def test_robomimic():
    assert_robomimic_windows("data/robomimic.hdf5")


def test_robomimic_sample_file(samples):
    assert_robomimic_windows(samples / "hdf5/robomimic_lift_low_dim.hdf5")


def test_signals():
    convert_example("signals.py")
    assert np.array_equal(
        sm.open("out/signals", "train")[0]["future"], np.load("data/signals/day0.npy")[48:64]
    )


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--stock"]])
def test_transforms_run_in_plain_beam_pipeline(monkeypatch, flags):
    from tensorflow.core.example.example_pb2 import Example

    monkeypatch.setattr(sys, "argv", ["beam_pipeline.py", *flags])
    runpy.run_path(str(EXAMPLES / "beam_pipeline.py"))

    energy = np.concatenate([h5py.File(f"data/events/run{n}.h5")["energy"] for n in range(3)])
    energy = energy[np.isfinite(energy).all(axis=1)]
    records = [record for path in Path("out/beam").glob("*.gz") for record in read_payloads(path)]
    actual = [
        np.frombuffer(Example.FromString(r).features.feature["energy"].bytes_list.value[0])
        for r in records
    ]
    expected = (energy - energy.mean(axis=0)) / energy.std(axis=0)
    np.testing.assert_allclose(np.sort(actual, axis=0), np.sort(expected, axis=0), atol=1e-12)
    assert len(Path("out/beam/rejected").read_text().splitlines()) == 15
