"""Loads a user-defined source or output, which is named as `file.py:Class`."""

import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from flawline.utils.errors import FlawlineError, summarize_exception
from flawline.utils.files import compute_hash
from flawline.utils.redaction import redact_credentials

T = TypeVar("T")
PLUGIN_PATTERN = re.compile(r"(.+\.py):(\w+)")


def load_plugin(reference: str, base_class: type[T], options: Mapping[str, Any], base_directory: Path = Path()) -> T:
    """Instantiate the subclass of `base_class` that `reference` names, with the keyword arguments `options`.

    `reference` is `file.py:Class`, with a path relative to `base_directory`.
    """
    match = PLUGIN_PATTERN.fullmatch(reference)
    if not match or not (path := base_directory / match[1]).is_file():
        raise FlawlineError(f"{reference} names no Python file. Give file.py:Class.")
    try:
        plugin = getattr(_import_file(path.resolve()), match[2])(**options)
    except Exception as error:
        raise FlawlineError(
            f"{reference} failed: {type(error).__name__}: {redact_credentials(summarize_exception(error))}"
        ) from error
    if not isinstance(plugin, base_class):
        raise FlawlineError(f"{reference} must be a subclass of flawline.{base_class.__name__}.")
    return plugin


@cache
def _import_file(path: Path) -> ModuleType:
    """Run the file at the resolved `path` once, so that a source and an output in it share their state."""
    name = f"flawline_plugin_{path.stem}_{compute_hash(os.fsencode(path))}"  # two directories can hold one file name
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module
