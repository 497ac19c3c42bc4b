# fashion-cnn from random weights, in float and at three low precisions: qjax run from-scratch
# The first and last layers keep 8 bits. The narrow activations are those that the other layers read.
# The data comes from Debian's dataset-fashion-mnist if that is installed, else from a checked download.
model: {zoo: fashion-cnn}
data:
  train: fashion-mnist:train
  evaluation: fashion-mnist:test
metric: accuracy
from_scratch: {epochs: 8, batch_size: 128, learning_rate: 0.006, weight_decay: 0.05, holdout: 3000}
recipes:
  w4a4: {weights: int4, activations: uint4, edge_bits: 8}
  w2a2: {weights: int2, activations: uint2, edge_bits: 8}
  binary: {weights: binary, activations: uint2, edge_bits: 8}
