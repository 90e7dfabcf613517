"""Errors, file access, input limits, schemas, system information, redaction, logging and progress."""
