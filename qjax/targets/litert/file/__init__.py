"""The `.tflite` format, read and written with the schema that ships in `ai-edge-litert`."""
