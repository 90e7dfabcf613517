import os


def select_by_soak_mode(short, full):
    """Return `full` under `make soak`, and `short` under `make test`."""
    return full if os.environ.get("FLAWLINE_SOAK") else short
