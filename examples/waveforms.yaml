# One HDF5 dataset for each waveform, with its metadata in a CSV file. Some waveforms are stored twice.
input: data/waveforms.h5
output: out/waveforms
sample: dataset
within: /traces
join:
  table: data/waveforms.csv
  left_on: name
  right_on: trace_name
  columns:
    station: station
    magnitude: magnitude
    label: {column: category, read_as: label}
steps:
  - rename: {data: waveform}
deduplicate: [waveform]
split: {train: 80%, test: 20%}
stratify: label
group_by: station
