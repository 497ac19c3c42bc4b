# timm's ResNet-18 on ImageNet images: QJAX_DATA=FOLDER qjax run resnet18
# FOLDER holds imagenet/calibration and imagenet/val, each with a folder of images for each class index.
# For another layout, add data.calibration=PATH data.evaluation=PATH.
model: hf:timm/resnet18.a1_in1k
data:
  calibration:
    path: $QJAX_DATA/imagenet/calibration
    limit: 256
    # A centre crop with no resize, for images that are already about this size. For full-size ones, add
    # crop_pct: 0.95 and interpolation: bicubic, as timm does.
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
  default: {}
  w8a8-minmax: {ranges: minmax}
  w8a16: {weights: int8, activations: int16, ranges: minmax}
