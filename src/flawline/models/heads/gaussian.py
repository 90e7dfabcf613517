"""Scores each cell by the distance of its features from one Gaussian, which is fitted to good parts.

Shapes:
    B: images or tiles in a batch
    F: feature channels
    H, W: rows and columns of cells
"""

import math

import torch
from torch import nn
from torch.nn import functional as F

from flawline.imaging.anomaly import AnomalySpec
from flawline.models.config import ModelConfig
from flawline.models.heads.base import Head, make_grid_points, to_corner_boxes

TOP_CELL_COUNT = 3
_SHRINKAGE = 0.1  # of the mean variance, added to each, so that directions with little data do not dominate
_MIN_VARIANCE = 1e-6  # for identical images


def pool_cells(features: torch.Tensor) -> torch.Tensor:
    """Average 3×3 cells of the centred `features`. Zero padding offsets the higher variance of border cells."""
    return F.avg_pool2d(features, 3, 1, 1, count_include_pad=True)


class GaussianMoments:
    """The sums from which a Gaussian over `channel_count` features follows, 3×3-averaged ones if `pooled`."""

    def __init__(self, channel_count: int, pooled: bool = True) -> None:
        self._pooled = pooled
        # An extra channel of ones records each cell's padding, so that the mean can be subtracted afterwards.
        self._products = torch.zeros(channel_count + 1, channel_count + 1, dtype=torch.float64)
        self._feature_sum = torch.zeros(channel_count, dtype=torch.float64)
        self._cell_count = 0

    def add_features(self, features: torch.Tensor) -> None:
        """Add every cell of `features` (B, F, H, W)."""
        padded = F.pad(features, (0, 0, 0, 0, 0, 1), value=1.0)
        cells = (pool_cells(padded) if self._pooled else padded).transpose(0, 1).flatten(1).double()
        self._products += (cells @ cells.T).cpu()
        self._feature_sum += features.sum((0, 2, 3)).cpu()
        self._cell_count += cells.shape[1]

    def add_moments(self, other: "GaussianMoments") -> None:
        """Add the cells that `other` has seen."""
        self._products += other._products
        self._feature_sum += other._feature_sum
        self._cell_count += other._cell_count

    def compute_whitening(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the weight (F, F) and the bias (F,) that centre and whiten the features.

        The matrix is symmetric, so fits to similar images give similar outputs, channel by channel.
        """
        mean = self._feature_sum / self._cell_count
        centring = torch.cat([torch.eye(len(mean)), -mean[:, None]], 1)
        variances, directions = torch.linalg.eigh(centring @ self._products @ centring.T / self._cell_count)
        variances = variances.clamp(min=0) + _SHRINKAGE * variances.mean().clamp(min=_MIN_VARIANCE)
        projection = (directions / variances.sqrt()) @ directions.T
        return projection.float(), (-projection @ mean).float()

    def write_whitening(self, convolution: nn.Conv2d) -> None:
        """Load the result of `compute_whitening` into the 1×1 `convolution`."""
        weight, bias = self.compute_whitening()
        convolution.load_state_dict({"weight": weight[..., None, None], "bias": bias})


class GaussianHead(Head):
    """Gives each cell of one feature map an anomaly score. It is fitted in closed form, and has no loss.

    `classifier` raises the scores of cells that resemble labelled defects, by `classifier_weight`, which is 0 without
    them. `threshold` is the image score from which a part is rejected.
    """

    TASK = "anomaly"
    # Rounding in the first stage and in the whitening moves more verdicts than the gate allows.
    INT8_FLOAT_CONVOLUTIONS = (5, 2)

    classifier_weight: torch.Tensor
    threshold: torch.Tensor
    cell_boxes: torch.Tensor

    def __init__(self, channels: dict[int, int], config: ModelConfig) -> None:
        """Build the head of `config` on the one level in `channels`."""
        super().__init__(channels, config)
        [(stride, channel_count)] = channels.items()
        height, width = config.input.shape[:2]
        self.spec = AnomalySpec(
            rows=math.ceil(height / stride), columns=math.ceil(width / stride), stride=stride, top_k=TOP_CELL_COUNT
        )
        self.whitening = nn.Conv2d(channel_count, channel_count, 1)
        self.classifier = nn.Conv2d(channel_count, 1, 1)
        self.register_buffer("classifier_weight", torch.zeros(()))
        self.register_buffer("threshold", torch.tensor(0.5, dtype=torch.float64))
        points = make_grid_points(height, width, stride)
        self.register_buffer("cell_boxes", to_corner_boxes(points[:, :2], points[:, 2:]), persistent=False)

    def get_anomaly_spec(self) -> AnomalySpec:
        """Return the layout of the cells in the candidates."""
        return self.spec

    def get_thresholds(self) -> tuple[float, ...]:
        """Return the threshold that the fit has set."""
        return (float(self.threshold),)

    def whiten_features(self, features: torch.Tensor) -> torch.Tensor:
        """Return `features` (B, F, H, W) whitened and pooled, with about unit variance on good parts."""
        return pool_cells(self.whitening(features))

    def forward(self, features: list[torch.Tensor]) -> tuple[torch.Tensor]:
        """Return the distances (B, 1, H, W) of the cells in `features`, in standard deviations."""
        whitened = self.whiten_features(features[0])
        distances = (whitened * whitened).mean(1, keepdim=True).sqrt()  # a sum could overflow in FP16
        return (distances + self.classifier_weight * F.softplus(self.classifier(whitened)),)

    def decode_outputs(self, *outputs: torch.Tensor) -> torch.Tensor:
        """Convert the distances in `outputs` to candidates (B, H × W, 5). A distance of 1 gets the score 0.5."""
        squares = (outputs[0] * outputs[0]).flatten(1)[..., None]
        return torch.cat([self.cell_boxes.expand(len(squares), -1, -1), squares / (1 + squares)], -1)
