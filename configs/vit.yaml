# ViT-B/16 on 300 ImageNet images: QJAX_DATA=FOLDER qjax run vit
# FOLDER is laid out as for resnet18.yaml. The images get the model's own preprocessing.
model: hf:google/vit-base-patch16-224
data:
  calibration: {path: $QJAX_DATA/imagenet/calibration, step: 15, limit: 32}
  evaluation: {path: $QJAX_DATA/imagenet/val, step: 4, limit: 300}
metric: accuracy
seeds: [0]
recipes:
  w8a8: {preset: transformer-w8a8}
