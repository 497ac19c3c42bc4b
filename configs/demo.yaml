# What widths, ranges and rounding do to a small CNN. It needs no network: qjax run demo
model: {zoo: digits-cnn}
data:
  train: digits:train
  calibration: digits:calibration
  evaluation: digits:test
metric: accuracy
seeds: [0]
recipes:
  # Narrower weights, each over its own minimum and maximum.
  w8a8-minmax: {weights: int8, ranges: minmax, export: auto}
  w4a8-minmax: {weights: int4, ranges: minmax}
  w2a8-minmax: {weights: int2, ranges: minmax}
  # The same 2 bits, with ranges searched for the least error, and then with better rounding too.
  w2a8-mse: {weights: int2, ranges: &mse {mse: {weights: true}}}
  w2a8-gptq: {weights: int2, ranges: *mse, methods: [gptq]}
  # One scheme under four range passes. The logits keep 8 bits, so that classes do not tie.
  w3a3-static: &w3a3
    weights: int3
    activations: uint3
    overrides: {head: {activations: uint8}}
    input_ranges: {x: [0, 1]}
    ranges: static
  w3a3-minmax: {<<: *w3a3, ranges: minmax}
  w3a3-mse: {<<: *w3a3, ranges: *mse}
  w3a3-learned: {<<: *w3a3, ranges: {learned: {steps: 200}}}
notes: |
  w4a8 means 4-bit weights and 8-bit activations. The rest of a name says how ranges were chosen: by fixed rules
  (static), from the extremes (minmax), for the least error (mse) or by gradient descent (learned). gptq starts
  from mse and also rounds the weights better. w2a8-minmax is there to fail, and qjax warns of such a model.
  One image is 0.28% of accuracy, so compare close rows by SQNR, the output's signal over its error. A bit is
  worth about 6 dB. Mismatches are output values in which the simulation and the integer model differ.
