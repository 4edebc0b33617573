# A tar of photos with their bounding boxes in a CSV, resized and stored as JPEG.
# First run: python examples/make_detection_data.py
input: data/detection/photos.tar/**/*.jpg
output: out/detection
decode: true
join:
  table: data/detection/boxes.csv
  left_on: stem
  right_on: photo
  multiple: true
  columns:
    boxes: [x0, y0, x1, y1]
    labels: {column: class, read_as: label}
steps:
  - resize:
      image: {size: [64, 64], fit: pad, boxes: boxes}
encodings: {image: jpeg}
split: {train: 80%, test: 20%}
