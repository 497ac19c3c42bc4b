# The ResNet-8 tables of docs/results.md: QJAX_DATA=FOLDER qjax run ablation-resnet8
# FOLDER is laid out as for resnet8.yaml. Only the rows with `train` read train.npz.
model: $QJAX_DATA/mlperf-tiny/pretrainedResnet.tflite
data:
  calibration: $QJAX_DATA/cifar10/calibration.npz
  train: $QJAX_DATA/cifar10/train.npz
  evaluation: $QJAX_DATA/cifar10/test.npz
metric: accuracy
seeds: [0]
recipes:
  w4a8: {preset: w4a8}
  w4a4: {preset: w4a4}
  # Trained. The budget is the size of the uniform 3-bit model.
  w3a8-trained: {weights: int3, edge_bits: 8, methods: [gptq], train: &short {steps: 400, keep_codes: true, learning_rate: 3.0e-3, scale_rate: 3.0e-3}}
  mixed-trained: {weights: int3, edge_bits: 8, methods: [{mixed_precision: {bytes: 36717}}, gptq], train: *short}
  w4a4-trained: {preset: w4a4, train: *short}
  w4a4-trained-acc16: {preset: w4a4, train: *short, accumulator_bits: 16}
  w3a8-qat: {weights: int3, edge_bits: 8, train: {steps: 2000}}
  mixed-qat: {weights: int3, edge_bits: 8, methods: [{mixed_precision: {bytes: 36717}}], train: {steps: 2000}}
  # Method by method.
  w4a8-nearest: {preset: w4a8, methods: []}
  w4a4-nearest: {preset: w4a4, methods: []}
  w4a4-equalize: {preset: w4a4, methods: [equalize]}
  w4a4-bias: {preset: w4a4, methods: [equalize, {bias_correction: {sequential: true}}]}
  w4a4-tune: {preset: w4a4, methods: [equalize, gptq, tune]}
  w4a4-adaround: {preset: w4a4, methods: [equalize, adaround]}
  w4a4-qdrop: {preset: w4a4, methods: [equalize, {adaround: {drop: 0.5}}]}
  learned-widths-trained: {weights: int3, edge_bits: 8, methods: [{learned_widths: {bytes: 36717}}, gptq], train: *short}
