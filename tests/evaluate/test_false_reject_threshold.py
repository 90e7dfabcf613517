import numpy as np
import pytest

from flawline.evaluate.false_reject_threshold import choose_false_reject_threshold
from flawline.utils.errors import FlawlineError


def draw_scores(generator, count):
    """Return scores whose logits have a Gumbel distribution, as the maximum over an image's cells has."""
    return 1 / (1 + np.exp(-generator.gumbel(0, 0.1, count)))


@pytest.mark.parametrize("image_count", [10, 20, 50, 100, 300, 2000])
def test_choose_false_reject_threshold_keeps_rate_on_new_images(image_count):
    generator = np.random.default_rng(0)
    new_scores = draw_scores(generator, 20_000)
    thresholds = [choose_false_reject_threshold(draw_scores(generator, image_count)).threshold for _ in range(200)]
    rates = np.array([(new_scores >= threshold).mean() for threshold in thresholds])
    assert 0.005 < rates.mean() <= 0.025
    assert (rates > 0.05).mean() < (0.15 if image_count < 50 else 0.05)


def test_choose_false_reject_threshold_says_what_the_sample_proves():
    generator = np.random.default_rng(0)
    large = choose_false_reject_threshold(draw_scores(generator, 1000))
    assert not large.is_extrapolated
    assert large.flagged.share <= 0.02 < large.flagged.high <= 0.05
    small = choose_false_reject_threshold(draw_scores(generator, 20))
    assert "0 of 20, 0.0% (95% interval 0.0% to 16.1%). They are too few" in str(small)


def test_choose_false_reject_threshold_passes_identical_scores():
    assert choose_false_reject_threshold([0.5] * 500).flagged.count == 0


def test_choose_false_reject_threshold_refuses_one_image():
    with pytest.raises(FlawlineError, match="at least 2 good images"):
        choose_false_reject_threshold([0.5])
