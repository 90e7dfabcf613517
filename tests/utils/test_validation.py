"""Messages for mistyped settings."""

import pytest

from flawline import FlawlineError
from flawline.data.settings import PartialRecipe
from flawline.export.settings import ExportSettings
from flawline.station.settings import StationSettings


def resolve_toml(settings_class, text, directory):
    (directory / "settings.toml").write_text(text)
    return settings_class.resolve(directory / "settings.toml", {})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[camra]", "camra is not known. Did you mean 'camera'?"),
        ("[rules.classes.pit]\nper_meter = 2", "rules.classes.pit.per_meter is not known. Did you mean 'per_metre'?"),
        ("[[outputs]]\nuses = 'a.py:B'", "outputs[1].uses is not known. Did you mean 'use'?"),
        ("replay_fps = 3", "'replay_fps' is a setting of [camera]."),
        ("camera = 'csi:0'", "camera must be a table: write [camera]"),
        ("[outputs]\nuse = 'a.py:B'", "write [[outputs]]"),
        ("[mqtt]", "mqtt.url is missing."),
        ("modbus.port = 70000", "modbus.port must be at most 65535, not 70000."),
        ("modbus.port = 'many'", "modbus.port must be a whole number."),
        ("modbus.allow = ['plc']", "must be an IP address or network"),
        ("camera.repeat = 'maybe'", "camera.repeat must be true or false."),
        ("camera.options = 3", "camera.options must be a table"),
        ("rules.ignore = [[1, 2, 3]]", "rules.ignore[1] has too few items."),
        ("line.position = 'frame'", "Did you mean 'frames'?"),
        ("line.mm_per_pixel = true", "line.mm_per_pixel"),
        ("rules.ignore = [[0, 0, true, 5]]", "rules.ignore[1][3] must be a number, not true."),
        ("line.lot = 4711.10", "quotes"),
        ('archive.folder = "D:\\flawline\\new"', "archive.folder contains a control character"),
        ('archive.folder = "D:\\data"', "single quotes"),
        ('archive.folder = "C:\\Users"', "single quotes"),
        ("page.token = 'hunter2'", "page.token must have at least 16 characters."),
    ],
)
def test_station_settings_error_names_the_key_and_the_fix(text, expected, tmp_path):
    with pytest.raises(FlawlineError) as raised:
        resolve_toml(StationSettings, text, tmp_path)
    message = str(raised.value)
    assert expected in message
    assert not any(raw in message for raw in ("Input should", "Extra inputs", "Value error", "hunter2"))


@pytest.mark.parametrize(
    ("settings_class", "text", "expected"),
    [
        (PartialRecipe, "dataset.renam = {}", "Did you mean 'rename'"),
        (ExportSettings, "int8.verdict = 0.1", "Did you mean 'verdicts'"),
        (ExportSettings, "calibration_images = true", "must be a number, not true"),
    ],
)
def test_recipe_error_names_the_key_and_the_fix(settings_class, text, expected, tmp_path):
    with pytest.raises(FlawlineError, match=expected):
        resolve_toml(settings_class, text, tmp_path)


def test_settings_keep_free_form_options_and_literal_paths(tmp_path):
    text = "camera.options = { ReverseX = true, Note = \"a\\nb\" }\narchive.folder = 'D:\\new'"
    settings = resolve_toml(StationSettings, text, tmp_path)
    assert settings.camera.options == {"ReverseX": True, "Note": "a\nb"}
    assert str(settings.archive.folder) == "D:\\new"


def test_settings_error_names_the_parameter_of_an_override():
    with pytest.raises(FlawlineError, match=r"^`calibration_images` many: it must be a whole number"):
        ExportSettings.resolve(None, {"calibration_images": "many"})


def test_settings_accept_toml_1_1_inline_table(tmp_path):
    settings = resolve_toml(StationSettings, "modbus = {\n  port = 1502,\n}", tmp_path)
    assert settings.modbus.port == 1502
