# A small CNN on scikit-learn's digits. It needs no network: qjax run digits
model: {zoo: digits-cnn}
data:
  train: digits:train
  calibration: digits:calibration
  evaluation: digits:test
metric: accuracy
seeds: [0]
recipes:
  uint8-static: {weights: uint8/tensor, activations: uint8, ranges: static, input_ranges: {x: [0, 1]}}
  uint8-calibrated: {weights: uint8/tensor, activations: uint8, ranges: percentile, input_ranges: {x: [0, 1]}}
  uint8-learned: {weights: uint8/tensor, activations: uint8, ranges: {learned: {steps: 200}}, input_ranges: {x: [0, 1]}}
  int16-static: {weights: int8, activations: int16, ranges: static, input_ranges: {x: [0, 1]}}
  int16-calibrated: {weights: int8, activations: int16, ranges: minmax, input_ranges: {x: [0, 1]}}
  int16-learned: {weights: int8, activations: int16, ranges: {learned: {steps: 200}}, input_ranges: {x: [0, 1]}}
  w4a4-learned: {weights: int4, activations: uint4, ranges: {learned: {steps: 200}}, input_ranges: {x: [0, 1]}}
