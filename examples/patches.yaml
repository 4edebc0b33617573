# Foreground patches of NIfTI volumes, in five folds that are stratified by diagnosis and keep each patient whole.
input: data/mri/images/*.nii.gz
output: out/patches
pattern: "images/{scan}.nii.gz"
sample: tile
tile: [8, 8, 8]
features:
  image: image
  mask: {file: "masks/{scan}.nii.gz"}
  scan: {part: scan}
  offsets: {part: index}
join:
  table: data/mri/diagnoses.csv
  left_on: scan
  right_on: Scan ID
  columns:
    patient: Patient ID
    label: {column: Diagnosis, read_as: label}
steps:
  - min_nonzero: {mask: 10%}
folds: 5
stratify: label
group_by: patient
