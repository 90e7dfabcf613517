"""LSNet (Wang et al. 2025), FLF-RCNN's backbone. Modules are named as in its published weights."""

from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import adapt_input_conv, load_state_dict
from torch import nn

from flawline.models.backbones.base import Backbone, locate_weights
from flawline.models.backbones.lsnet_blocks import BIAS_TABLE_SIZE, ConvBatchNorm, LSNetBlock, resize_bias_table

_STRIDES = (8, 16, 32, 64)
# Each stage's channel count and block count.
VARIANTS = {
    "lsnet-t": ((64, 128, 256, 384), (0, 2, 8, 10)),
    "lsnet-s": ((96, 192, 320, 448), (1, 2, 8, 10)),
    "lsnet-b": ((128, 256, 384, 512), (4, 6, 8, 10)),
}
_REPOSITORY = "jameslahm/lsnet"


class LSNet(Backbone):
    """A patch embedding and up to four stages, at strides 8 to 64."""

    def __init__(self, name: str, strides: Sequence[int] | None, in_channels: int, weights: Path | bool) -> None:
        """Build the variant `name` with outputs at `strides`, for images with `in_channels`. `weights`: see
        `build_backbone`.
        """
        super().__init__()
        widths, depths = VARIANTS[name]
        self.channels = {stride: widths[_STRIDES.index(stride)] for stride in strides or _STRIDES}
        stem_width = widths[0]
        self.patch_embed = nn.Sequential(
            ConvBatchNorm(in_channels, stem_width // 4, 3, stride=2),
            nn.ReLU(inplace=True),
            ConvBatchNorm(stem_width // 4, stem_width // 2, 3, stride=2),
            nn.ReLU(inplace=True),
            ConvBatchNorm(stem_width // 2, stem_width, 3, stride=2),
        )
        self._stage_names = [f"blocks{number}" for number in range(1, _STRIDES.index(max(self.channels)) + 2)]
        for index, stage_name in enumerate(self._stage_names):
            previous_width = widths[index - 1]
            width = widths[index]
            stage = nn.Sequential()
            if index:
                stage.extend(
                    [
                        ConvBatchNorm(previous_width, previous_width, 3, stride=2, groups=previous_width),
                        ConvBatchNorm(previous_width, width),
                    ]
                )
            stage.extend(LSNetBlock(width, depth, use_attention=index == 3) for depth in range(depths[index]))
            self.add_module(stage_name, stage)
        self.stage_ends = self._stage_names if depths[0] else ["patch_embed", *self._stage_names[1:]]
        if weights:
            filename = f"{name.replace('-', '_')}.pth"
            with locate_weights(name, weights, _REPOSITORY, filename) as local_path:
                path = local_path or huggingface_hub.hf_hub_download(_REPOSITORY, filename)
                self._load_published_weights(load_state_dict(str(path), use_ema=False), in_channels)
            self.fold_input_normalization(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)

    def forward(self, pixels: torch.Tensor) -> list[torch.Tensor]:
        """Return the feature maps of `pixels`, finest first."""
        x = self.patch_embed(pixels)
        features = {}
        for stride, name in zip(_STRIDES, self._stage_names, strict=False):
            x = self.get_submodule(name)(x)
            features[stride] = x
        return [features[stride] for stride in self.channels]

    def _load_published_weights(self, published_state: dict[str, torch.Tensor], in_channels: int) -> None:
        """Load the classifier's `published_state` strictly, adapting the stem to `in_channels`."""
        unused_prefixes: tuple[str, ...] = ("head.", "head_dist.")
        if "blocks4" not in self._stage_names:
            unused_prefixes += ("blocks4.",)
        state = {}
        for key, tensor in published_state.items():
            if key.startswith(unused_prefixes) or key.endswith(".attention_bias_idxs"):
                continue
            if key.endswith(".attention_biases"):
                tensor = resize_bias_table(tensor, BIAS_TABLE_SIZE, BIAS_TABLE_SIZE)
            state[key] = tensor
        state["patch_embed.0.c.weight"] = adapt_input_conv(in_channels, state["patch_embed.0.c.weight"])
        self.load_state_dict(state)
