"""The files that name the classes of segmentation masks: CVAT's `labelmap.txt` and LabelMe's `class_names.txt`."""

import re
from dataclasses import dataclass
from pathlib import Path

from flawline.data.naming_conventions import read_nonempty_lines
from flawline.utils.errors import FlawlineError

BACKGROUND = "background"
IGNORE = "__ignore__"
CLASS_MAP_FILES = ("labelmap.txt", "class_names.txt", "label_names.txt", "labels.txt", "classes.txt")
_VOC_IGNORE_COLOR = 0xE0E0C0
_LABELMAP_LINE = re.compile(r"(.+?)\s*:\s*(?:(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3}))?\s*(?::[^:]*:[^:]*|:[^:]*)?")


@dataclass(frozen=True)
class ClassMap:
    """Class names by mask index, and by colour as 0xRRGGBB. A name may be `BACKGROUND` or `IGNORE`."""

    file: Path
    by_index: dict[int, str]
    by_color: dict[int, str]


def find_class_maps(directories: set[Path], files: list[Path]) -> dict[Path, ClassMap]:
    """Return the nearest class map among `files` for each of the mask `directories` that has one in or above it."""
    candidates = [file for file in files if file.name.lower() in CLASS_MAP_FILES]
    candidates.sort(key=lambda file: (-len(file.parts), CLASS_MAP_FILES.index(file.name.lower())))
    class_maps: dict[Path, ClassMap] = {}
    for file in candidates:
        covered = [path for path in directories if path not in class_maps and path.is_relative_to(file.parent)]
        if covered and (class_map := _read_class_map(file)):
            class_maps.update(dict.fromkeys(covered, class_map))
    return class_maps


def _read_class_map(file: Path) -> ClassMap | None:
    """Parse `file`. Return None for a list that does not start with the background, which numbers boxes instead."""
    lines = [line for line in read_nonempty_lines(file) if not line.startswith("#")]
    if file.name.lower() == "labelmap.txt" and any(":" in line for line in lines):
        return _parse_labelmap(file, lines)
    names = [_normalize_name(line) for line in lines]
    if names[:1] == [IGNORE]:  # LabelMe gives it the index -1
        del names[0]
    return ClassMap(file, dict(enumerate(names)), {}) if names[:1] == [BACKGROUND] else None


def _parse_labelmap(file: Path, lines: list[str]) -> ClassMap:
    """Parse the `lines` of `file`, which have the form `name:red,green,blue:parts:actions`."""
    names = []
    by_color: dict[int, str] = {}
    for line in lines:
        match = _LABELMAP_LINE.fullmatch(line)
        channels = [int(value) for value in match.groups()[1:] if value] if match else []
        if not match or ":" in match[1] or max(channels, default=0) > 255:
            raise FlawlineError(f"{file}: {line[:60]!r} is not of the form `name:red,green,blue::`. Correct it.")
        name = _normalize_name(match[1])
        names.append(name)
        if channels and (other := by_color.setdefault(int.from_bytes(bytes(channels), "big"), name)) != name:
            raise FlawlineError(f"{file} gives '{other}' and '{name}' the same colour. Change one and export again.")
    if BACKGROUND in names:
        names.remove(BACKGROUND)
    if BACKGROUND not in by_color.values():
        by_color.setdefault(0, BACKGROUND)
    by_color.setdefault(_VOC_IGNORE_COLOR, IGNORE)
    return ClassMap(file, dict(enumerate([BACKGROUND, *names])), by_color)


def _normalize_name(name: str) -> str:
    """Return `name`, mapping each tool's spelling of the two reserved classes to `BACKGROUND` and `IGNORE`."""
    reserved = {"background": BACKGROUND, "ignore": IGNORE, "ignored": IGNORE}
    return reserved.get(name.strip("_").lower(), name)
