"""The files that describe a YOLO data set: `data.yaml` and lists of class names."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from flawline.data.annotations import parse_number
from flawline.data.dataset import DatasetIssue
from flawline.data.naming_conventions import SPLIT_BY_NAME, read_nonempty_lines
from flawline.imaging.images import is_image
from flawline.utils.errors import FlawlineError
from flawline.utils.files import read_text
from flawline.utils.limits import MAX_NESTING_DEPTH, MAX_SETTINGS_BYTES, translate_recursion_error

Configs = dict[Path, dict[str, Any]]


def read_configs(files: list[Path]) -> Configs:
    """Return the content of each YAML file among `files` that has `names` or `kpt_shape`, outermost first."""
    configs = {}
    yaml_files = [file for file in files if file.name.lower().endswith((".yaml", ".yml"))]
    for file in sorted(yaml_files, key=lambda file: (len(file.parts), file.stem.lower() != "data")):
        try:
            # BaseLoader keeps every value as text: a class called "no" or "01" stays that. YAML forbids tabs.
            with translate_recursion_error(file):
                config = yaml.load(read_text(file, MAX_SETTINGS_BYTES).expandtabs(4), yaml.BaseLoader)
        except (yaml.YAMLError, ValueError, OverflowError) as error:
            reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())[:200]
            raise FlawlineError(f"{file} is not valid YAML ({reason}). Repair it.") from error
        if isinstance(config, dict) and ("names" in config or "kpt_shape" in config):
            configs[file] = config
    return configs


def parse_class_names(file: Path, config: dict[str, Any]) -> dict[int, str]:
    """Return the class name for each id in `config`, the content of `file`."""
    names = dict(enumerate(config["names"])) if isinstance(config["names"], list) else config["names"]
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise FlawlineError(f"{file}: `names` must be a list of class names, or a map from id to name.")
    return {int(parse_number(key, file, "names")): name.strip() or str(key) for key, name in names.items()}


def read_class_list(file: Path) -> dict[int, str]:
    """Return the class name for each id in `file`, which has one name on each line."""
    return {index: line.strip() for index, line in enumerate(read_text(file).splitlines()) if line.strip()}


def list_nearest_files(files: Iterable[Path], directory: Path) -> list[Path]:
    """Return those of `files` that are closest to `directory`. Tools write a class list for each directory."""

    def measure_proximity(file: Path) -> tuple[int, bool, bool]:
        """Return a sort key that grows as `file` lies closer to the label directory."""
        common_depth = len(Path(os.path.commonpath([file.parent, directory])).parts)
        return common_depth, directory.is_relative_to(file.parent), file.name == "data.yaml"

    proximities = {file: measure_proximity(file) for file in files}
    highest = max(proximities.values(), default=None)
    return [file for file, proximity in proximities.items() if proximity == highest]


def read_split_paths(configs: Configs, issues: list[DatasetIssue]) -> dict[Path, str]:
    """Return the split of each image or directory that `configs` list, and append stale paths to `issues`."""
    split_paths: dict[Path, str] = {}
    for file, config in reversed(configs.items()):
        split_paths.update(_read_config_splits(file, config, issues))
    return split_paths


def _read_config_splits(config_file: Path, config: dict[str, Any], issues: list[DatasetIssue]) -> dict[Path, str]:
    """Return the split of each path in `config`, from `config_file`, and report stale paths in `issues`."""
    paths: dict[Path, str] = {}
    for key in sorted(config.keys() & SPLIT_BY_NAME.keys(), key=lambda key: SPLIT_BY_NAME[key]):
        for entry in config[key] if isinstance(config[key], list) else [config[key]]:
            if not entry:
                continue
            if not (isinstance(entry, str) and isinstance(config.get("path", ""), str)):
                raise FlawlineError(f"{config_file}: `path` must be a path, and `{key}` one or a list of them.")
            if (path := _resolve_path(config_file.parent, f"{config.get('path', '')}/{entry}")) is None:
                message = (
                    f"Neither {key}: {entry} nor any tail of it is in {config_file.parent}. Labels are paired by name."
                )
                issues.append(DatasetIssue("stale path", str(config_file), message, harmless=True))
                continue
            if is_image(path):
                paths.setdefault(path, SPLIT_BY_NAME[key])
                continue
            members = (
                [path] if path.is_dir() else [_resolve_path(path.parent, line) for line in read_nonempty_lines(path)]
            )
            for member in filter(None, members):
                # Configs often name the training images as val too, or the val images as test.
                if paths.get(member) != "train":
                    paths[member] = SPLIT_BY_NAME[key]
    return paths


def _resolve_path(base: Path, entry: str) -> Path | None:
    """Return the longest suffix of the path `entry` that exists in `base`. Exports hold another machine's paths."""
    parts = [part for part in entry.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    candidates = (base.joinpath(*parts[start:]) for start in range(len(parts))[-MAX_NESTING_DEPTH:])
    return next((path for path in candidates if os.path.exists(path)), None)  # noqa: PTH110 (accepts any length)
