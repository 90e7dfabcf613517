"""The interface of a backbone, and error handling for pretrained weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
import torch
from torch import nn

from flawline.utils.errors import FlawlineError, check_choice, summarize_exception

STAGE_COUNT = 4


class Backbone(nn.Module):
    """Maps raw grey or BGR pixels (batch, channels, height, width), 0 to 255, to feature maps, finest first."""

    channels: dict[int, int]  # each output's channel count, keyed by stride, finest first
    stage_ends: list[str]  # the name of each stage's last module

    def get_stage_layers(self) -> list[list[nn.Module]]:
        """Return each stage's layers that have parameters. The stem belongs to the first stage."""
        names = [f"{name}." for name, _ in self.named_modules()]
        layers = list(self.modules())
        ends = [
            1 + max(index for index, name in enumerate(names) if name.startswith(f"{end}."))
            for end in self.stage_ends[:-1]
        ]
        stages = [layers[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
        return [[layer for layer in stage if list(layer.parameters(recurse=False))] for stage in stages]

    def get_residual_blocks(self) -> dict[str, nn.Module]:
        """Return, by name, the blocks with an identity shortcut, without which the model still runs."""
        return {name: block for name, block in self.named_modules() if getattr(block, "has_skip", False)}

    def drop_block(self, name: str) -> None:
        """Replace the residual block `name` with the identity."""
        check_choice("block", name, self.get_residual_blocks())
        self.set_submodule(name, nn.Identity())

    @torch.no_grad()
    def fold_input_normalization(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """Fold pretraining's RGB `mean` and `std` (0 to 1) into the stem, so that no graph needs a layer for them."""
        stem = next(layer for layer in self.modules() if isinstance(layer, nn.Conv2d))
        norm = next(layer for layer in self.modules() if isinstance(layer, nn.BatchNorm2d))
        assert norm.running_mean is not None and norm.running_var is not None
        means = 255 * torch.tensor(mean)
        stds = 255 * torch.tensor(std)
        gain = stds.mean()
        if stem.in_channels == 3:
            stem.weight.mul_((gain / stds).view(1, 3, 1, 1))
            offset = stem.weight.sum((2, 3)) @ means
            stem.weight.copy_(stem.weight.flip(1))  # pretrained on RGB, fed BGR
        else:
            offset = stem.weight.sum((1, 2, 3)) * means.mean()
        norm.running_mean.mul_(gain).add_(offset)
        norm.running_var.add_(norm.eps).mul_(gain**2)


@contextmanager
def locate_weights(name: str, weights: Path | bool, repository: str, filename: str) -> Iterator[Path | None]:
    """Yield the local file of `weights` for the backbone `name`, if any, and convert a load failure to FlawlineError.

    `repository` and `filename` locate the weights on the model hub. There is no fallback to random weights.
    """
    if isinstance(weights, Path) and not weights.is_file():
        raise FlawlineError(f"`weights` {weights} does not exist. Give a file of weights for {name}.")
    try:
        if weights is True:
            yield _find_cached_weights(repository, filename)
        else:
            yield weights or None
    except Exception as error:
        if not weights:
            raise
        if isinstance(weights, Path):
            raise FlawlineError(
                f"`weights` {weights} does not hold weights for {name}: {summarize_exception(error)}"
            ) from error
        raise FlawlineError(
            f"Cannot get pretrained weights for {name} from the model hub ({summarize_exception(error)}). "
            f"Download {filename} from https://huggingface.co/{repository} and give it with `weights`, or train from "
            "random weights with `no_pretrained`."
        ) from error


def _find_cached_weights(repository: str, filename: str) -> Path | None:
    """Return the cached `filename` of `repository`, which needs no connection, or None if it must be downloaded.

    Raise at once if the hub is then unreachable: a download retries for a minute.
    """
    cached_path = huggingface_hub.try_to_load_from_cache(repository, filename)
    if isinstance(cached_path, str):
        return Path(cached_path)
    huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, filename))
    return None
