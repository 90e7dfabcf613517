"""Pruning: `prune(run)` takes the command line's options."""

from flawline.prune.stage import prune

__all__ = ["prune"]
