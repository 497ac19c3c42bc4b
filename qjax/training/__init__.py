"""One trainer, for learned ranges and for quantization-aware training."""
