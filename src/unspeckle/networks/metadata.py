"""The version of the model file format, which docs/training.md specifies."""

FORMAT_VERSION = 2
