"""Training: `train(data, out=...)` takes the command line's options."""

from flawline.train.stage import train

__all__ = ["train"]
