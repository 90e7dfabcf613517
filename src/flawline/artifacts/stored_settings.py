"""Compares the inputs that a stage stored with those of a new request, across releases.

Stored settings are validated by the current schema first, so a setting that was added later takes its default. The
defaults are stored beside the settings, so a default that changed later can be told from a value that the user changed.
"""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from flawline.utils.schema import Settings

SettingsT = TypeVar("SettingsT", bound=Settings)


def _make_tolerance(map_drop: float, class_map_drop: float = 0.05) -> dict[str, float]:
    """Return a stored accuracy tolerance that allows `map_drop` overall and `class_map_drop` for each class."""
    return {"map": map_drop, "class_map": class_map_drop, "verdicts": 0.03}


# The first release stored no defaults. These are its defaults by stage, without those that were None. Never edit them.
_FIRST_RELEASE_DEFAULTS: dict[str, dict[str, Any]] = {
    "train": {
        "model": "nano",
        "ratio_count": 5,
        "pretrained": True,
        "freeze": 0,
        "unfreeze": False,
        "freeze_statistics": False,
        "rest_first_stage": True,
        "optimizer": "muon",
        "learning_rate": 0.0015,
        "schedule": "cosine",
        "warm_up": 0.03,
        "final_rate": 0.02,
        "weight_decay": 0.05,
        "seed": 0,
        "augmentation": {
            "mosaic": 0.25,
            "zoom": 1.25,
            "stretch": 1.1,
            "shift": 0.1,
            "flip_horizontal": 0.5,
            "flip_vertical": 0.5,
            "brightness": 0.1,
            "contrast": 0.1,
            "crops": True,
            "calm_share": 0.1,
        },
    },
    "prune": {
        "method": "slim",
        "block_share": 0.3,
        "align": 16,
        "floor": 0.25,
        "rate": 0.5,
        "distil": True,
        "max_recall_drop": 0.15,
        "control": False,
    },
    "export": {
        "targets": ["fp32", "cpu-int8", "tensorrt-fp16", "tensorrt-int8"],
        "calibration_images": 128,
        "fp32": _make_tolerance(0.001),
        "fp16": _make_tolerance(0.005),
        "wide": _make_tolerance(0.05, 0.15),
        "bf16": _make_tolerance(0.01),
        "int8": _make_tolerance(0.01),
    },
}


def dump_settings(settings: Settings, exclude: Collection[str] = ()) -> dict[str, Any]:
    """Return the `settings` and `defaults` entries of a stage's inputs, without the fields named in `exclude`."""
    return {
        "settings": settings.model_dump(mode="json", exclude=set(exclude)),
        "defaults": type(settings)().model_dump(mode="json", exclude=set(exclude)),
    }


def list_changed_inputs(
    stage_name: str,
    stored_inputs: Mapping[str, Any],
    inputs: Mapping[str, Any],
    settings: Settings,
    *,
    ignore: Collection[str] = (),
    keep_stored_defaults: bool = True,
) -> list[str]:
    """Return the names of the inputs and settings in which a request differs from a stored stage.

    Args:
        stage_name: "train", "prune" or "export".
        stored_inputs: The inputs in the stage's record.
        inputs: The requested inputs, which include `dump_settings(settings)`.
        settings: The requested settings.
        ignore: Names of settings that are not compared.
        keep_stored_defaults: Whether a setting that was left at its default both times counts as unchanged, even if
            the default has changed since.
    """
    other_names = [name for name in {**stored_inputs, **inputs} if name not in ("settings", "defaults")]
    changed = [name for name in other_names if stored_inputs.get(name) != inputs.get(name)]
    try:
        stored = _validate_stored(stored_inputs, settings, ignore).model_dump(mode="json")
    except ValidationError as error:
        return [".".join(map(str, detail["loc"])) for detail in error.errors()] + changed

    stored_values = _flatten_tables(stored)
    stored_defaults = _flatten_tables(stored_inputs.get("defaults", _FIRST_RELEASE_DEFAULTS[stage_name]))
    explicit_values = _flatten_tables(settings.model_dump(mode="json", exclude_unset=True))
    changed_settings = []
    for name, value in _flatten_tables(inputs["settings"]).items():
        if name == "format_version" or name in ignore or stored_values.get(name) == value:
            continue
        is_default_both_times = name not in explicit_values and stored_values.get(name) == stored_defaults.get(name)
        if not (keep_stored_defaults and is_default_both_times):
            changed_settings.append(name)
    return changed_settings + changed


def restore_settings(stored_inputs: Mapping[str, Any], settings: SettingsT, ignore: Collection[str] = ()) -> SettingsT:
    """Return `settings` with the stored value of each field in `stored_inputs`, except those named in `ignore`."""
    stored = _validate_stored(stored_inputs, settings, ignore)
    return settings.model_copy(update={name: getattr(stored, name) for name in stored.model_fields_set})


def _validate_stored(stored_inputs: Mapping[str, Any], settings: SettingsT, ignore: Collection[str]) -> SettingsT:
    """Validate the settings in `stored_inputs` with the class of `settings`, except those named in `ignore`."""
    values = {name: value for name, value in stored_inputs["settings"].items() if name not in ignore}
    return type(settings).model_validate(values)


def _flatten_tables(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Replace the nested tables in `values` with dotted names after `prefix`, such as `augmentation.mosaic`."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat |= _flatten_tables(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat
