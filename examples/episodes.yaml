# Robot episodes, one in each file: a decoded camera frame with the next 16 actions.
input: data/episodes/*.h5
output: out/episodes
sample: window
features: [camera, state, action]
window:
  action: "0:16"
edge: pad
steps:
  - decode_image: [camera]
normalize:
  action: {method: quantile, quantiles: [0.01, 0.99], axis: -1}
split: {train: 75%, test: 25%}
group_by: file
