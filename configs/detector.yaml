# MediaPipe's short-range face detector on photographs: QJAX_DATA=FOLDER qjax run detector
# The model is in a wheel:
#   pip download --no-deps --python-version 3.12 mediapipe==0.10.14
#   python -m zipfile -e mediapipe-0.10.14-*.whl FOLDER
# FOLDER also holds imagenet/calibration and imagenet/val. Any folders of photographs with some faces will do:
# add model=PATH data.calibration=PATH data.evaluation=PATH.
# The metric is box-ap-vs-float: how well the float model's own detections are kept, which is not accuracy.
# With labelled boxes it is box-ap: add data.evaluation.labels=COCO.json "data.evaluation.classes=[face]".
model: $QJAX_DATA/mediapipe/modules/face_detection/face_detection_short_range.tflite
data:
  calibration:
    path: $QJAX_DATA/imagenet/calibration
    limit: 250
    preprocess: &unit {mean: 127.5, std: 127.5}
  evaluation:
    path: $QJAX_DATA/imagenet/val
    preprocess: *unit
metric:
  # The numbers are those of MediaPipe's face_detection_short_range.pbtxt and face_detection.pbtxt.
  box-ap:
    boxes: regressors[0:4]
    scores: classificators
    activation: sigmoid
    order: xywh
    divisor: 128
    anchors: [[16, 16, 2], [8, 8, 6]]
    sizes: linear
    nms: 0.3
seeds: [0]
recipes:
  # Where there is no face the outputs run into the thousands, and calibrated ranges would leave a face no codes.
  # A sigmoid is flat beyond 16, and a box's numbers are pixels of an image of 128.
  w8a8: {target: litert, tensor_ranges: &outputs {classificators: [-16, 16], regressors: [-160, 160]}}
  w8a16: {preset: w8a16, target: litert, tensor_ranges: *outputs}
