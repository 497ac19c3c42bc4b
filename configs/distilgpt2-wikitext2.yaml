# distilgpt2 on the first 32 windows of 512 tokens of WikiText-2: QJAX_DATA=FOLDER qjax run distilgpt2-wikitext2
# FOLDER holds wikitext2/wiki.valid.raw and wikitext2/wiki.test.raw.
# For another layout, add data.calibration=PATH data.evaluation=PATH.
model: hf:distilbert/distilgpt2
data:
  calibration: {path: $QJAX_DATA/wikitext2/wiki.valid.raw, length: 512, limit: 32}
  evaluation: {path: $QJAX_DATA/wikitext2/wiki.test.raw, length: 512, limit: 32}
metric: perplexity
seeds: [0]
recipes:
  # The embeddings and the head stay in float.
  w4-group128-gptq:
    weights: uint4/group128
    activations: null
    methods: [gptq]
    overrides: &head {lm_head: {weights: null, product_inputs: null}}
  w8a8-token: {preset: transformer-w8a8, product_inputs: uint8/token, overrides: *head}
