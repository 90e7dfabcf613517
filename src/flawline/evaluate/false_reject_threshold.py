"""Sets a threshold from the scores of good images alone, for a false-reject rate."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flawline.evaluate.thresholds import compute_logit
from flawline.utils.errors import FlawlineError
from flawline.utils.statistics import ProportionEstimate

DEFAULT_FALSE_REJECT_RATE = 0.02
DEFAULT_FALSE_REJECT_BOUND = 0.05
MIN_GOOD_IMAGE_COUNT = 2  # fewer show no spread
_LOGIT_MARGIN = 0.01  # above the highest score that must pass, so that a back end's rounding cannot flag that image
_TAIL_FRACTION = 0.25
_MIN_TAIL_COUNT = 8


class FalseRejectThreshold(NamedTuple):
    """A `threshold`, and the good images that it has `flagged`, with the confidence interval of their rate."""

    threshold: float
    flagged: ProportionEstimate
    is_extrapolated: bool  # whether the sample was too small for the bound, so that a margin was added

    def __str__(self) -> str:
        """Return what the sample proves, as sentences."""
        text = f"Good images flagged at the threshold {self.threshold:.3f}: {self.flagged}."
        if self.is_extrapolated:
            text += " They are too few to prove a lower rate, so the threshold has a margin above their highest score."
        return text


def choose_false_reject_threshold(
    good_scores: Sequence[float] | np.ndarray,
    rate: float = DEFAULT_FALSE_REJECT_RATE,
    upper_bound: float = DEFAULT_FALSE_REJECT_BOUND,
) -> FalseRejectThreshold:
    """Return the lowest threshold that flags at most the fraction `rate` of good images, on average.

    Args:
        good_scores: (n,), between 0 and 1: the scores of good images that the model was not fitted to.
        rate: The highest expected false-reject rate.
        upper_bound: The limit on the upper end of the rate's 95% interval. If the sample is too small to meet it, the
            threshold is extrapolated above the highest score.
    """
    scores = np.asarray(good_scores, np.float32)
    image_count = len(scores)
    if image_count < MIN_GOOD_IMAGE_COUNT:
        raise FlawlineError(
            f"A threshold for a false-reject rate needs at least {MIN_GOOD_IMAGE_COUNT} good images that the model was "
            f"not fitted to, and there are {image_count}. Add more good images."
        )
    logits = np.sort(compute_logit(scores))[::-1]
    allowed_count = get_allowed_flag_count(image_count, rate, upper_bound)
    if allowed_count is not None:
        logit = logits[allowed_count]
    else:
        required_count = max(ProportionEstimate.get_required_sample_count(upper_bound), 1 / rate)
        logit = _extrapolate_maximum(logits, required_count)
    threshold = min(math.ceil(1e6 / (1 + math.exp(-logit - _LOGIT_MARGIN))) / 1e6, 1.0)
    flagged = ProportionEstimate.from_counts(int((scores >= np.float32(threshold)).sum()), image_count)
    return FalseRejectThreshold(threshold, flagged, allowed_count is None)


def get_allowed_flag_count(image_count: int, rate: float, upper_bound: float) -> int | None:
    """Return how many of `image_count` good images a threshold may flag, or None if they are too few even for 0.

    The expected false-reject rate stays within `rate`, and the upper end of its 95% interval within `upper_bound`.
    """
    # A new image exceeds the (k + 1)-th highest of n scores with probability (k + 1) / (n + 1).
    counts = reversed(range(min(int(rate * (image_count + 1)), image_count)))
    return next(
        (count for count in counts if ProportionEstimate.from_counts(count, image_count).high <= upper_bound), None
    )


def _extrapolate_maximum(descending_values: np.ndarray, sample_count: float) -> float:
    """Return the maximum to expect of `sample_count` values, from fewer `descending_values` and an exponential tail.

    That tail is heavier than a normal one, so the estimate errs towards fewer false rejects.
    """
    tail_count = max(round(_TAIL_FRACTION * len(descending_values)), _MIN_TAIL_COUNT)
    tail = descending_values[: tail_count + 1]
    mean_excess = (tail[:-1] - tail[-1]).mean()
    return float(tail[0] + mean_excess * math.log(sample_count / len(descending_values)))
