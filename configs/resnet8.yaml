# MLPerf Tiny's ResNet-8 on CIFAR-10: QJAX_DATA=FOLDER qjax run resnet8
# FOLDER holds the model from github.com/mlcommons/tiny, and .npz files with x (uint8, NHWC) and y.
# For another layout, add model=PATH data.calibration=PATH data.train=PATH data.evaluation=PATH.
model: $QJAX_DATA/mlperf-tiny/pretrainedResnet.tflite
data:
  calibration: $QJAX_DATA/cifar10/calibration.npz
  train: $QJAX_DATA/cifar10/train.npz
  evaluation: $QJAX_DATA/cifar10/test.npz
metric: accuracy
seeds: [0]
recipes:
  uint8-static: {weights: uint8/tensor, activations: uint8, ranges: static, input_ranges: {input_1: [0, 255]}}
  w8a8: {}
  w8a16: {weights: int8, activations: int16, ranges: minmax}
  w4a4-learned: {weights: int4, activations: uint4, edge_bits: 8, ranges: learned}
  w4a4-qat: {weights: int4, activations: uint4, edge_bits: 8, train: {steps: 2000}}
  w4a4-gptq-qat: {preset: w4a4, train: {steps: 2000, keep_codes: true}}
