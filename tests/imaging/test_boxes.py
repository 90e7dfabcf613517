import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import box_iou

from flawline.imaging.boxes import compute_iou_matrix, match_greedy
from tests.support.fuzz import MAX_EXAMPLES

pytestmark = pytest.mark.soak
fuzz_settings = settings(max_examples=MAX_EXAMPLES)
BOXES = st.lists(st.tuples(*[st.floats(0, 500)] * 2, *[st.floats(0.5, 500)] * 2), min_size=1, max_size=6).map(
    lambda rows: np.array([(x, y, x + width, y + height) for x, y, width, height in rows])
)


@fuzz_settings
@given(BOXES, BOXES, st.floats(0.5, 8), st.floats(-100, 100))
def test_iou_matrix_matches_torchvision_under_scaling_and_translation(first, second, scale, shift):
    ious = compute_iou_matrix(first, second)
    np.testing.assert_allclose(ious, box_iou(torch.tensor(first), torch.tensor(second)), atol=1e-6)
    np.testing.assert_allclose(ious, compute_iou_matrix(second * scale + shift, first * scale + shift).T, atol=1e-6)
    np.testing.assert_allclose(compute_iou_matrix(first, first).diagonal(), 1, atol=1e-6)


@fuzz_settings
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5))))
def test_match_greedy_is_one_to_one_and_maximal(ranked_pairs):
    pairs = match_greedy(ranked_pairs)
    assert len(set(pairs.values())) == len(pairs)
    assert set(ranked_pairs[:1]) <= set(pairs.items()) <= set(ranked_pairs)
    assert all(first in pairs or second in pairs.values() for first, second in ranked_pairs)
