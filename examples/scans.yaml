# One sample a file, with its mask in a second file. No subject is in two splits.
input: data/scans/*.npy
output: out/scans
sample: file
pattern: "subject{subject:d}_visit{visit:d}.npy"
features:
  scan: data
  mask: {file: "subject{subject}_visit{visit}_mask.npy", path: data}
  subject: {part: subject}
steps:
  - slice: {scan: "..., :3"}
  - transpose: {scan: [2, 0, 1]}
normalize:
  scan: {method: minmax, axis: 0}
split: {train: 0.7, test: 0.3}
group_by: subject
