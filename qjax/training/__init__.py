"""One optimizer loop, and on it the trainer for learned ranges and quantization-aware training."""
