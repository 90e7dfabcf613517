"""Metrics, error analysis and threshold selection. It does not import PyTorch."""
