"""The Detector, model resolution and latency measurement. Imports PyTorch only to open a checkpoint."""
