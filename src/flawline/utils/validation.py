"""Turns pydantic's validation errors into messages about settings, and refuses silent type conversions."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

Location = tuple[str | int, ...]

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")
_WINDOWS_PATH = re.compile(r"[A-Za-z]:[\x00-\x1f\\]")
BACKSLASH_ADVICE = "Within double quotes a backslash starts an escape: use single quotes, or forward slashes in a path"
# By the first word of pydantic's error type.
_EXPECTED_TYPES = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "string": "text in quotes",
    "path": "a path in quotes",
    "pattern": "a valid regular expression in single quotes",
    "tuple": "a list in square brackets",
    "list": "a list in square brackets",
    "set": "a list in square brackets",
    "frozen": "a list in square brackets",
}
_CONSTRAINTS = {
    "greater_than": "must be greater than {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be less than {lt}",
    "less_than_equal": "must be at most {le}",
    "multiple_of": "must be a multiple of {multiple_of}",
    "string_too_short": "must have at least {min_length} characters",
    "string_too_long": "must have at most {max_length} characters",
    "string_pattern_mismatch": "must match the regular expression {pattern}",
    "too_short": "must have at least {min_length} items",
    "too_long": "must have at most {max_length} items",
    "ip_any_address": "must be an IP address in quotes, such as '127.0.0.1'",
    "ip_any_network": "must be an IP address or network in quotes, such as '192.168.1.0/24'",
}


def describe_error(model: type[BaseModel], values: Mapping[str, Any], error: ValidationError) -> tuple[Location, str]:
    """Return the location in `values` of the main cause of `error`, and a sentence on what `model` expects there.

    The sentence follows the setting's name. It never quotes free text, which may be a secret.
    """
    # A misspelt key also makes the right one missing, so it comes first. In a union, the deepest branch fits best.
    details = max(
        error.errors(), key=lambda item: (item["type"] == "extra_forbidden", len(_locate_error(values, item)))
    )
    location = _locate_error(values, details)
    kind = details["type"]
    if kind in ("too_short", "too_long") and isinstance(details["input"], str):  # a SecretStr
        kind = f"string_{kind}"
    context = details.get("ctx", {})
    if kind == "extra_forbidden":
        return location, _describe_unknown_key(model, location)
    if kind == "missing":
        if isinstance(details["loc"][-1], int):
            return location, "has too few items."
        return (*location, details["loc"][-1]), "is missing. Add it."
    if kind in _CONSTRAINTS:
        limits = {name: f"{value:g}" if isinstance(value, float) else value for name, value in context.items()}
        actual = f", not {details['input']}" if isinstance(details["input"], int | float) else ""
        return location, f"{_CONSTRAINTS[kind].format_map(limits)}{actual}."
    if kind in ("literal_error", "enum"):
        hint = _suggest_match(str(details["input"]), re.findall(r"'([^']*)'", context["expected"]))
        return location, f"must be {context['expected']}, not {details['input']!r}.{hint}"
    if kind.startswith(("model", "dict")):
        table = _find_table(model, location)
        settings = f" Its settings are: {', '.join(table.model_fields)}." if table else ""
        header = ".".join(key for key in location if isinstance(key, str))
        header = f"[[{header}]]" if location and isinstance(location[-1], int) else f"[{header}]"
        return location, f"must be a table: write {header} on a line, and its settings below.{settings}"
    expected = _EXPECTED_TYPES.get(kind.partition("_")[0])
    if expected and isinstance(details["input"], dict) and _find_table(model, location):
        return location, f"must be a list of tables: write [[{format_location(location)}]] above each."
    if expected:
        return location, f"must be {expected}."
    reason = str(context.get("error", details["msg"])).replace("Input should", "it must")
    return location, f"is not valid: {reason.rstrip('.')}."


def find_misread_value(toml_value: Any, parsed: Any, location: Location = ()) -> tuple[Location, str] | None:
    """Compare the TOML value `toml_value` with the validated value `parsed`, recursively.

    Returns:
        The location of the first value whose meaning changed, and a sentence on it; or None.
    """
    children: list[tuple[str | int, Any, Any]] = []
    if isinstance(toml_value, dict) and isinstance(parsed, BaseModel | dict):
        fields = dict(parsed)
        children = [(key, value, fields[key]) for key, value in toml_value.items() if key in fields]
    elif isinstance(toml_value, list) and isinstance(parsed, list | tuple):
        children = [(index, *pair) for index, pair in enumerate(zip(toml_value, parsed, strict=False))]
    elif isinstance(toml_value, bool) and isinstance(parsed, int | float | str) and not isinstance(parsed, bool):
        expected = "text in quotes" if isinstance(parsed, str) else "a number"
        return location, f"must be {expected}, not {str(toml_value).lower()}."
    elif isinstance(toml_value, float) and isinstance(parsed, str):
        return location, "must be text in quotes: as a number it would lose its trailing zeros."
    elif isinstance(toml_value, str) and _CONTROL_CHARACTER.search(toml_value):
        is_free_form = "options" in location and not _WINDOWS_PATH.match(toml_value)
        if isinstance(parsed, PurePath) or not is_free_form:
            return location, f"contains a control character. {BACKSLASH_ADVICE}."
    misreads = (find_misread_value(value, result, (*location, key)) for key, value, result in children)
    return next(filter(None, misreads), None)


def format_location(location: Location) -> str:
    """Return `location` as a dotted key. List items count from 1."""
    return "".join(f"[{key + 1}]" if isinstance(key, int) else f".{key}" for key in location).removeprefix(".")


def _locate_error(values: Any, details: ErrorDetails) -> Location:
    """Return the part of the location in `details` that exists in `values`, without pydantic's union tags."""
    location = []
    for key in details["loc"]:
        is_index = isinstance(values, list | tuple) and isinstance(key, int) and key < len(values)
        if is_index or (isinstance(values, Mapping) and key in values):
            location.append(key)
            values = values[key]
    return tuple(location)


def _describe_unknown_key(model: type[BaseModel], location: Location) -> str:
    """Return a sentence on the unknown key at `location`, with the keys that `model` accepts there."""
    key = str(location[-1])
    table = _find_table(model, location[:-1])
    names = [name for name in table.model_fields if name != "format_version"] if table else []
    hint = _suggest_match(key, names)
    if other_table := next((path for path, fields in _list_tables(model) if key in fields), None):
        hint += f" '{key}' is a setting of {other_table}."
    return f"is not known.{hint} Choose from: {', '.join(names)}."


def _suggest_match(word: str, choices: Sequence[str]) -> str:
    """Return a question that names the one of `choices` closest to `word`, or an empty string if none is close."""
    matches = difflib.get_close_matches(word.lower(), choices, n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def _find_model(annotation: Any) -> type[BaseModel] | None:
    """Return the model in `annotation`, looking through unions and containers."""
    if arguments := get_args(annotation):
        return next(filter(None, map(_find_model, arguments)), None)
    return annotation if isinstance(annotation, type) and issubclass(annotation, BaseModel) else None


def _is_mapping(annotation: Any) -> bool:
    """Return whether the type `annotation` is or contains a dict."""
    return getattr(annotation, "__origin__", None) is dict or any(map(_is_mapping, get_args(annotation)))


def _find_table(model: type[BaseModel], location: Location) -> type[BaseModel] | None:
    """Return the model within `model` that validates the table at `location`."""
    keys = [key for key in location if isinstance(key, str)]
    if not keys:
        return model
    field = model.model_fields.get(keys[0])
    if field is None or (child := _find_model(field.annotation)) is None:
        return None
    return _find_table(child, tuple(keys[2:] if _is_mapping(field.annotation) else keys[1:]))


def _list_tables(model: type[BaseModel], path: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the name and the fields of `model`, whose dotted key is `path`, and of every table in it."""
    yield f"[{path}]" if path else "the top level, above the first table", model.model_fields
    for name, field in model.model_fields.items():
        if child := _find_model(field.annotation):
            suffix = ".NAME" if _is_mapping(field.annotation) else ""
            yield from _list_tables(child, f"{path}.{name}{suffix}".removeprefix("."))
