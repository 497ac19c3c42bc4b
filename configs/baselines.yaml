# Arm NN's and MindSpore Lite's quantizers beside qjax's own ranges, on Fashion-MNIST: qjax run baselines
model: {zoo: fashion-cnn}
data:
  train: fashion-mnist:train
  calibration: fashion-mnist:calibration
  evaluation: fashion-mnist:test
metric: accuracy
seeds: [0]
recipes:
  # Without data
  armnn-static: {preset: armnn, input_ranges: {x: [0, 1]}}
  armnn-static-16: {preset: armnn, activations: QSymmS16, input_ranges: {x: [0, 1]}}
  propagate: {ranges: propagate, input_ranges: {x: [0, 1]}}
  mindspore-weights: {preset: mindspore-weights}
  mindspore-weights-3: {preset: mindspore-weights, weights: uint3}
  # Calibrated
  armnn-refined: {preset: armnn, ranges: minmax}
  mindspore: {preset: mindspore}
  default: {}
