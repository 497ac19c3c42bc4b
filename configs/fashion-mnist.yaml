# A CNN with batch norm, a residual add, a depthwise layer and a concat, trained here and then quantized.
# The data comes from Debian's dataset-fashion-mnist if that is installed, else from a checked download.
# For a folder of your own, give each source as {path: fashion-mnist:test, folder: DIR}.
model: {zoo: fashion-cnn}
data:
  train: fashion-mnist:train
  calibration: fashion-mnist:calibration
  evaluation: fashion-mnist:test
metric: accuracy
recipes:
  uint8-static: {weights: uint8/tensor, activations: uint8, ranges: static, input_ranges: {x: [0, 1]}}
  uint8-calibrated: {weights: int8, activations: uint8}
  int16-calibrated: {weights: int8, activations: int16, ranges: minmax}
  w4a4-calibrated: {weights: int4, activations: uint4, edge_bits: 8, ranges: mse}
  w4a4-learned: {weights: int4, activations: uint4, edge_bits: 8, ranges: learned}
  w4a4-qat: {weights: int4, activations: uint4, edge_bits: 8, train: {steps: 2000}}
