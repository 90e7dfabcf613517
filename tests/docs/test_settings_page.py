import pytest

from docs.generate_settings import FILE_KINDS, OUTPUT_PATH, list_settings, render_page
from flawline.export.settings import ExportSettings
from flawline.station.settings import StationSettings


def test_settings_page_matches_schemas():
    assert OUTPUT_PATH.read_text(encoding="utf-8") == render_page(), "Run `python docs/generate_settings.py`."


@pytest.mark.parametrize("settings_class", [kind[1] for kind in FILE_KINDS])
def test_settings_have_descriptions(settings_class):
    rows = list_settings(settings_class)
    assert [key for key, _, _, description in rows if not description and not key.startswith("**")] == []


def test_list_settings_gives_nested_keys_with_types_and_defaults():
    rows = {key: (kind, default) for key, kind, default, _ in list_settings(StationSettings)}
    assert rows["`modbus.port`"] == ("integer ≥ 0, ≤ 65535", "`5020`")
    assert rows["`mqtt.url`"] == ("string", "required")
    assert rows["`rules.classes.NAME.reject`"] == ("number > 0, ≤ 1", "unset")


def test_list_settings_prefers_table_default_to_class_default():
    defaults = {key: default for key, _, default, _ in list_settings(ExportSettings)}
    assert defaults["`fp32.map`"] == "`0.001`"
    assert defaults["`int8.map`"] == "`0.01`"
