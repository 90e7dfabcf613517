"""The readers of images, model files, settings and typed text, under generated input."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from flawline import FlawlineError
from flawline.artifacts.model_file import ModelFile
from flawline.evaluate.threshold_tuning import parse_rate
from flawline.export.settings import ExportSettings
from flawline.imaging.images import decode_image
from flawline.prune.settings import PruneSettings
from flawline.station.settings import StationSettings
from flawline.station.sources.opencv_config import parse_source
from flawline.train.settings import TrainSettings
from flawline.utils.redaction import redact_credentials
from tests.support.factories import V1_FIXTURE_DIRECTORY
from tests.support.fuzz import MAX_EXAMPLES, corrupt_bytes, generate_mutations

pytestmark = pytest.mark.soak
fuzz_settings = settings(max_examples=MAX_EXAMPLES)
PIXELS = np.random.default_rng(0).integers(0, 256, (24, 32), np.uint8)


@pytest.fixture(scope="module")
def input_path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "file"


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".tif", ".webp", ".pgm"])
@fuzz_settings
@given(st.data())
def test_decode_image_refuses_or_fully_decodes_damaged_file(suffix, data):
    content = cv2.imencode(suffix, PIXELS)[1].tobytes()
    with suppress(FlawlineError):
        truncated = decode_image(content[: data.draw(st.integers(0, len(content)))], Path("a"))
        np.testing.assert_array_equal(truncated, decode_image(content, Path("a")))
    with suppress(FlawlineError):
        assert decode_image(data.draw(corrupt_bytes(content)), Path("a")).size


def test_model_file_is_refused_or_unchanged_after_damage(input_path):
    version_1 = ModelFile.read(V1_FIXTURE_DIRECTORY / "run/export/cpu-int8.onnx")
    intact = version_1.write_with_info(input_path, version_1.info)
    graph_bytes = onnx.load_from_string(intact.content).graph.SerializeToString()
    outcomes = Counter()

    @fuzz_settings
    @given(corrupt_bytes(intact.content))
    @example(intact.content)
    @example(intact.content.replace(graph_bytes[2000:2016], bytes(16), 1))
    def check_content(content):
        input_path.write_bytes(content)
        try:
            file = ModelFile.read(input_path)
        except FlawlineError:
            outcomes["refused"] += 1
            return
        outcomes["accepted"] += 1
        assert graph_bytes in file.content
        assert file.info == intact.info

    check_content()
    assert outcomes["accepted"] and outcomes["refused"]


@pytest.mark.parametrize("settings_class", [TrainSettings, PruneSettings, ExportSettings, StationSettings])
def test_settings_load_or_name_their_file_after_mutation(settings_class, input_path):
    lines = (
        (V1_FIXTURE_DIRECTORY / f"{settings_class.__name__.removesuffix('Settings').lower()}.toml")
        .read_text()
        .splitlines()
    )
    for mutation in generate_mutations("\n".join(line.partition("#")[0] for line in lines)):
        input_path.write_text(mutation, "utf-8")
        try:
            assert settings_class.resolve(input_path, {}).format_version <= 1
        except FlawlineError as error:
            assert str(input_path) in str(error)


@pytest.mark.parametrize(
    ("is_valid", "valid_parts"),
    [(lambda text: parse_source(text).error_hint, ["0"]), (lambda text: 0 < parse_rate(text) < 1, ["1", "%"])],
    ids=["source", "rate"],
)
def test_text_parsers_accept_or_raise_flawline_error(is_valid, valid_parts):
    tokens = st.sampled_from(["csi", ":", "rtsp://", "/dev/video", "!", "%", ",", "0", "9" * 5000, "²"])
    accepted_texts = []

    @fuzz_settings
    @given(st.lists(tokens | st.text("ab1.= ")))
    @example(valid_parts)
    def check_parts(parts):
        with suppress(FlawlineError):
            assert is_valid("".join(parts))
            accepted_texts.append("".join(parts))

    check_parts()
    assert "".join(valid_parts) in accepted_texts


@fuzz_settings
@given(st.text(":/@?#%&= a!"), st.sampled_from(["rtsp://a:{}@h/x", "mqtts://a:{}@h:1"]))
def test_redact_credentials_removes_any_password(password, address):
    assert "s3cret" not in redact_credentials(address.format(f"s3cret{password}s3cret"))
