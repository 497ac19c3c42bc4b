# SmolLM2-135M on the first 8 windows of 512 tokens of WikiText-2: QJAX_DATA=FOLDER qjax run smollm2
# FOLDER holds wikitext2/wiki.valid.raw and wikitext2/wiki.test.raw.
# For another layout, add data.calibration=PATH data.evaluation=PATH.
model: hf:HuggingFaceTB/SmolLM2-135M
data:
  calibration: {path: $QJAX_DATA/wikitext2/wiki.valid.raw, length: 512, limit: 16}
  evaluation: {path: $QJAX_DATA/wikitext2/wiki.test.raw, length: 512, limit: 8}
metric: perplexity
seeds: [0]
recipes:
  w8a8: {preset: decoder-w8a8}
  w4a4: {preset: decoder-w4a4}
  w4a4-unrotated: {preset: decoder-w4a4, methods: [gptq]}
