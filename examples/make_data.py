"""Writes the small inputs that the example recipes read, into `data/`."""

import io
from pathlib import Path

import h5py
import nibabel
import numpy as np
from PIL import Image
from scipy.io import netcdf_file

random = np.random.default_rng(0)

for directory in ("events", "scans", "signals", "photos/cat", "photos/dog"):
    Path("data", directory).mkdir(parents=True, exist_ok=True)
for directory in ("weather", "mri/images", "mri/masks", "episodes"):
    Path("data", directory).mkdir(parents=True, exist_ok=True)

for run in range(3):
    with h5py.File(f"data/events/run{run}.h5", "w") as file:
        energy = random.gamma(2.0, 10.0, (500, 8))
        energy[::100, 3] = np.nan
        file.create_dataset("energy", data=energy, compression="gzip")
        file["label"] = random.integers(0, 3, 500)

for subject in range(12):
    for visit in (1, 2):
        scan = random.integers(0, 4096, (24, 24, 4), np.uint16)
        np.save(f"data/scans/subject{subject}_visit{visit}.npy", scan)
        np.save(f"data/scans/subject{subject}_visit{visit}_mask.npy", scan[..., 0] > 2048)

for day in range(4):
    np.save(f"data/signals/day{day}.npy", random.normal(size=(1000, 3)).cumsum(axis=0))

for class_name in ("cat", "dog"):
    for index in range(5):
        pixels = random.integers(0, 256, (20 + index, 32, 3), np.uint8)
        Image.fromarray(pixels).save(f"data/photos/{class_name}/{index}.png")

waveforms = random.normal(size=(60, 200, 3)).astype(np.float32)
waveforms[50:] = waveforms[:10]
with h5py.File("data/waveforms.h5", "w") as file:
    for index, waveform in enumerate(waveforms):
        file[f"traces/{index:04d}"] = waveform
rows = [
    f"{index:04d},ST{index % 10},{'earthquake' if index % 3 else 'noise'},{index / 10}\n"
    for index in random.permutation(62)
]
Path("data/waveforms.csv").write_text("trace_name,station,category,magnitude\n" + "".join(rows))

for month in np.arange("2017-11", "2019-03", dtype="datetime64[M]"):
    days = np.arange(month, month + np.timedelta64(1, "M"), dtype="datetime64[D]")
    with netcdf_file(f"data/weather/{month}.nc", "w") as file:
        dimensions = {"time": len(days), "level": 2, "latitude": 3, "longitude": 4}
        for name, size in dimensions.items():
            file.createDimension(name, size)
        time = file.createVariable("time", "i", ["time"])
        time[:], time.units = np.arange(len(days)), f"days since {days[0]}"
        file.createVariable("latitude", "f", ["latitude"])[:] = [40, 50, 60]
        temperature = file.createVariable("temperature", "f", list(dimensions))
        temperature[:] = random.normal([[[280]], [[220]]], 5, temperature.shape)

rows = ["Scan ID;Patient ID;Diagnosis"]
for scan in range(20):
    volume = random.integers(0, 1000, (16, 16, 8), np.int16)
    mask = np.zeros(volume.shape, np.uint8)
    mask[: 6 + scan % 7, :8] = 1
    for directory, values in (("images", volume), ("masks", mask)):
        image = nibabel.Nifti1Image(values, np.eye(4))
        nibabel.save(image, f"data/mri/{directory}/{scan:03d}.nii.gz")
    rows.append(f"{scan:03d};P{scan // 2};{'glioma' if scan < 10 else 'healthy'}")
Path("data/mri/diagnoses.csv").write_text("\r\n".join(rows), "utf-8-sig")  # As Excel exports it.

with h5py.File("data/robomimic.hdf5", "w") as file:
    for episode in range(5):
        file[f"data/demo_{episode}/actions"] = random.normal(size=(20 + episode, 7))
        file[f"data/demo_{episode}/obs/robot0_eef_pos"] = random.normal(size=(20 + episode, 3))
    file["mask/train"] = np.array([b"demo_0", b"demo_2", b"demo_3"])
    file["mask/valid"] = np.array([b"demo_1", b"demo_4"])

for episode in range(8):
    frames = []
    for pixels in random.integers(0, 256, (20 + episode, 12, 16, 3), np.uint8):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG")
        frames.append(buffer.getvalue())
    with h5py.File(f"data/episodes/episode{episode}.h5", "w") as file:
        file["camera"] = np.array(frames).view(np.uint8).reshape(len(frames), -1)  # Zero-padded.
        file["state"] = np.stack([np.full(len(frames), episode), np.arange(len(frames))], axis=1)
        file["action"] = random.normal(size=(len(frames), 7))
