# Images, kept as their PNG bytes, with the class taken from the folder's name.
input: data/photos/*/*.png
output: out/photos
features:
  image: image
  label: {part: folder, read_as: label}
shuffle: 1
