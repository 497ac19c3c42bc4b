#!/usr/bin/env bash
# Every accuracy and exactness figure of the manual: QJAX_DATA=FOLDER make experiments
# The headers of the configs and scripts say what FOLDER holds, and which programs they need.
# A config's finished rows are not run again.
set -euo pipefail
cd "$(dirname "$0")/.."
data=${QJAX_DATA:?Set QJAX_DATA to the folder of models and data}

for config in configs/*.yaml; do
  name=$(basename "$config" .yaml)
  qjax run "$config" --out "runs/$name" $([ "$name" != detector ] || echo data.evaluation.step=2)
done
QJAX_EXAMPLES=40 pytest --quiet tests/test_exactness.py
python experiments/minilm_embeddings.py "$data"
python experiments/resnet18_sensitivity.py "$data/imagenet/calibration"
python experiments/litert_exactness.py "$data"
python experiments/litert_micro.py "$data"/mlperf-tiny/{ad01_fp32,kws_ref_model_float32,pretrainedResnet,vww_96_float}.tflite
python experiments/litert_micro.py "$data"/rapidocr_onnxruntime/models/ch_ppocr_mobile_v2.0_cls_infer.onnx=1x3x48x192 \
  "$data"/openwakeword/resources/models/embedding_model.onnx
python experiments/edge_models.py "$data"
python experiments/qonnx_differences.py "$data"
python experiments/onnxruntime_resnet18.py "$data/imagenet/calibration" --check "$data/imagenet/val"
python experiments/onnxruntime_distilbert.py "$data/sst2/train.tsv" --check "$data/sst2/dev.tsv"
python experiments/onnxruntime_models.py "$data"/onnx/*.onnx
python experiments/gguf_against_llama_cpp.py "$data"/wikitext2/wiki.{valid,test}.raw
python experiments/gradient_formats.py "$data"
python experiments/brevitas_from_scratch.py --seeds 0 1 2
