"""Facts about a float model that passes, recipes and metrics ask for. Nothing here changes a model."""
