"""Detection of misspelt class names."""

import pytest

from flawline.data.class_names import are_names_similar


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("Oil spot", "oil_spot", True),
        ("scratch", "scrach", True),
        ("crack", "carck", True),
        ("pit", "pits", True),
        ("defect_a", "defect_b", False),
        ("class1", "class2", False),
        ("patches", "scratches", False),
        ("划痕", "划伤", False),
    ],
)
def test_are_names_similar_detects_misspellings(first, second, expected):
    assert are_names_similar(first, second) == expected
