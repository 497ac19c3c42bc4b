# The ResNet-18 table of docs/results.md: QJAX_DATA=FOLDER qjax run ablation-resnet18
# FOLDER is laid out as for resnet18.yaml.
model: hf:timm/resnet18.a1_in1k
data:
  calibration:
    path: $QJAX_DATA/imagenet/calibration
    preprocess: &crop
      crop: 224
      scale: 1/255
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]
  evaluation:
    path: $QJAX_DATA/imagenet/val
    preprocess: *crop
metric: accuracy
seeds: [0]
recipes:
  w4a8: {preset: w4a8}
  w8a8-tensor-corrected: {weights: int8/tensor, methods: [equalize, bias_correction]}
  w4a4: {preset: w4a4}
  w4a4-gptq: {preset: w4a4, methods: [gptq]}
  w4a4-products: {preset: w4a4, activations: uint8, product_inputs: uint4}
  w4a4-nearest: {preset: w4a4, methods: []}
  w4a8-nearest: {preset: w4a8, methods: []}
  w8a8-tensor: {weights: int8/tensor}
  w8a8-tensor-equalized: {weights: int8/tensor, methods: [equalize]}
