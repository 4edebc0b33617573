"""Generates the inputs of detection.yaml: photos of coloured rectangles, and their boxes."""

import csv
import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

COLORS = {"blue": (30, 60, 220), "red": (220, 40, 30)}

directory = Path("data/detection")
directory.mkdir(parents=True, exist_ok=True)
random = np.random.default_rng(0)
rows: list[tuple[object, ...]] = [("photo", "x0", "y0", "x1", "y1", "class")]
with tarfile.open(directory / "photos.tar", "w") as archive:
    for index in range(20):
        photo = Image.new("RGB", (128, int(random.choice([64, 96, 128]))), "gray")
        for column in range(1 + index % 3):
            x0, y0 = 40 * column + 4, int(random.integers(30))
            box, class_name = (x0, y0, x0 + 32, y0 + 30), str(random.choice(list(COLORS)))
            photo.paste(COLORS[class_name], box)
            rows.append((f"{index:03d}", *box, class_name))
        content = io.BytesIO()
        photo.save(content, "jpeg")
        member = tarfile.TarInfo(f"photos/{index:03d}.jpg")
        member.size = content.tell()
        content.seek(0)
        archive.addfile(member, content)
with (directory / "boxes.csv").open("w", newline="") as file:
    csv.writer(file).writerows(rows)
