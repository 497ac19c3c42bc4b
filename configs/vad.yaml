# Silero's voice activity detector, streamed over whole recordings: QJAX_DATA=FOLDER qjax run vad
# The model is in a wheel:
#   pip download --no-deps silero-vad==6.3 && python -m zipfile -e silero_vad-6.3-*.whl FOLDER
# FOLDER also holds .wav files in speech/calibration and speech/test. In qjax's source, this makes some:
#   python experiments/synthesize_speech.py FOLDER
# For your own, add model=PATH data.calibration=PATH data.evaluation=PATH. Beside NAME.wav, NAME.labels.txt
# has a line for each span of speech, with its start and end in seconds. Without them the metric is agreement.
model: $QJAX_DATA/silero_vad/data/silero_vad.onnx
constants: {sr: &rate 16000}
shapes: {input: [null, 576]}
state: {state: stateN}
data:
  calibration:
    path: $QJAX_DATA/speech/calibration
    audio: &frames {sample_rate: *rate, frame: 512, context: 64}
  evaluation:
    path: $QJAX_DATA/speech/test
    audio: *frames
metric: f1
seeds: [0]
recipes:
  default: {}
  litert: {export: tflite}
  w8a16: {preset: w8a16}
