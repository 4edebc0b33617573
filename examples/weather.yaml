# Monthly netCDF files as one series: the steps t-1 and t, with t+1 as the target.
input: data/weather/*.nc
output: out/weather
pattern: "{year:d}-{month:d}.nc"
sample: window
concat: true
features:
  temperature: temperature
  time: time
  latitude: {path: latitude, repeat: true}
window:
  temperature: [-1, 0]
  target: {from: temperature, offsets: [1]}
normalize:
  temperature: {axis: 1}  # For each level. It applies to target too.
split_by: year
split: {train: [2017, 2018], test: [2019]}
