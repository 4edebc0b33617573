# A robomimic file, split by the lists of episodes that it holds.
input: data/robomimic.hdf5
output: out/robomimic
sample: window
within: /data/demo_*
features:
  actions: actions
  position: obs/robot0_eef_pos
  subset: {part: name, listed_in: [/mask/train, /mask/valid]}
window:
  actions: "0:16"
edge: pad
split_by: subset
keep_splits: [train, valid]
