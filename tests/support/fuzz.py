"""Generators of corrupt variants of a valid file."""

import re

from hypothesis import strategies as st

from tests.support.soak import select_by_soak_mode

MAX_EXAMPLES = select_by_soak_mode(20, 1000)
_TOKEN = r'"[^"\n]*"|-?\d+(?:\.\d+)?|\w+|\[[^\[\]]*\]|\{[^{}]*\}'
_EDGE_CASE_VALUES = [
    *("0", "-1", "0.5", "1e308", "1e999", "1e-320", "NaN", "nan", "inf", "9" * 30, "9" * 5000, "²", "٣"),
    *("", "null", "true", "[]", "{}", "[[]]", "[null]", "[1]", '{"a": 1}', '""', '" "', '"0"', '"."', '".."', '"/"'),
    *('"\\ud800"', '"\\u0000"', '"../../a.png"', '"http://["', f'"{"a" * 5000}.png"', "*a", "&a [*a]", "&#0;"),
]


def generate_mutations(text):
    """Yield `text` with each value, name, list and table replaced by each edge case. Most variants still parse."""
    spans = [match.span(1) for match in re.finditer(rf"(?<!\w)(?=({_TOKEN}))", text)]
    mutations = [(start, end, value) for start, end in spans for value in _EDGE_CASE_VALUES]
    return (text[:start] + value + text[end:] for start, end, value in mutations[:: select_by_soak_mode(5, 1)])


@st.composite
def corrupt_bytes(draw, content):
    """Draw `content` truncated, or with a few bytes replaced."""
    start = draw(st.integers(0, len(content) - 1))
    tail = b"" if draw(st.booleans()) else content[start + draw(st.integers(0, 4)) :]
    return content[:start] + draw(st.binary(max_size=4)) + tail
