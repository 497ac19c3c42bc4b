# DistilBERT on the 872 development rows of SST-2: QJAX_DATA=FOLDER qjax run distilbert-sst2
# FOLDER holds sst2/train.tsv and sst2/dev.tsv, as GLUE has them.
# For another layout, add data.calibration=PATH data.evaluation=PATH.
model: hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english
data:
  calibration: {path: $QJAX_DATA/sst2/train.tsv, limit: 256}
  evaluation: $QJAX_DATA/sst2/dev.tsv
metric: accuracy
seeds: [0]
recipes:
  w8a8: {preset: transformer-w8a8}
  integer: {preset: transformer-integer}
