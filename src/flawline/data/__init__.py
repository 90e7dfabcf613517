"""Labelled images: a reader for each format, validation and splits. It does not import PyTorch."""
