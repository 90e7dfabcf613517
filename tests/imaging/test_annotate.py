import numpy as np
import pytest

from flawline.imaging.annotate import annotate_frame, find_font, render_label
from tests.support.factories import make_detections


@pytest.mark.parametrize("names", [("划痕", "污渍"), ("긁힘", "얼룩"), ("é", "è")])
def test_annotate_frame_draws_non_ascii_class_names(names):
    if not all(map(find_font, names)):
        pytest.skip("no installed font has these characters")
    frame = np.zeros((400, 400), np.uint8)
    first, second = (
        annotate_frame(frame, make_detections([[9, 50, 99, 99]], [0.5], [0], [name]), "REJECT") for name in names
    )
    assert (first != second).any()


def test_render_label_falls_back_to_class_number_without_font(capfd):
    np.testing.assert_array_equal(render_label("\U0010fffd", 3, 20), render_label("class 3", 0, 20))
    assert "Install one" in capfd.readouterr().err
