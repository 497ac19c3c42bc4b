"""LiteRT's `.tflite` files, read and written with the schema that ships in `ai-edge-litert`."""
