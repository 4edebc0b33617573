# Rows of a table, spread over several files.
input: data/events/*.h5
output: out/events
sample: row
steps:
  - finite: energy
  - cast: {energy: float32}
normalize:
  energy: {axis: 0}  # a mean and a deviation for each column
split: {train: 80%, test: 20%}
shuffle: 1
