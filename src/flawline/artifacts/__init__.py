"""Stored formats: the model file, the run directory, the training log and the device profile."""
