"""Interprets directory, file and tag names: splits, good parts and defects."""

import re
from functools import lru_cache
from pathlib import Path

from flawline.utils.files import read_text

SPLIT_BY_NAME = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_GOOD_NAMES = (
    "good|ok|okay|normal|clean|flawless|defectfree|(no|non|not|without)defect(s|ive)?"
    "|良品|正常|合格|无瑕疵|无缺陷|无疵点|양품|정상"
)
_DEFECT_NAMES = (
    "defect(s|ive)?|bad|ng|nok|nio|ko|anomal(y|ies|ous)|abnormal|faulty|fail(s|ed)?|reject(s|ed)?"
    "|不良品?|不合格|异常|異常|불량"
)
_NOUNS = "images?|imgs?|pictures?|photos?|parts?|samples?|pieces?|products?|data|set"
_QUALIFIERS = f"({_NOUNS}|{'|'.join(SPLIT_BY_NAME)}|cam|camera|line|lot|batch|图片|样本)*"
_GOOD_PATTERN = re.compile(f"{_QUALIFIERS}({_GOOD_NAMES}){_QUALIFIERS}")
_DEFECT_PATTERN = re.compile(f"{_QUALIFIERS}({_DEFECT_NAMES}|(!|n|no|not|non|nicht|pas)(ok|good)){_QUALIFIERS}")


def _extract_letters(name: str) -> str:
    """Return `name` in lower case, without digits and separators. `!` is kept because it negates."""
    return re.sub(r"[^\w!]|[\d_]", "", name.casefold())


@lru_cache(4096)
def is_good_directory_name(name: str) -> bool:
    """Return whether the whole of `name` denotes good parts: `OK`, `NoDefect_images`, `cam1_good`.

    A name that only contains such a word, as `N_OK` and `normal_maps` do, is not evidence.
    """
    return bool(_GOOD_PATTERN.fullmatch(_extract_letters(name)))


@lru_cache(4096)
def is_defect_directory_name(name: str) -> bool:
    """Return whether the whole of `name` denotes defective parts of no particular class: `NG`, `not_ok`."""
    return bool(_DEFECT_PATTERN.fullmatch(_extract_letters(name)))


def has_reject_word(name: str) -> bool:
    """Return whether `name` qualifies a word for rejected parts, as `NG_scratch` does and `OK_NG` does not."""
    words = re.findall(r"[^\W\d_]+", name.casefold())
    return not {"ng", "nok", "nio"}.isdisjoint(words) and not any(map(is_good_directory_name, words))


def parse_split_from_file_name(name: str) -> str | None:
    """Return the split that a label file's `name`, such as `instances_train2017`, mentions."""
    return next((SPLIT_BY_NAME[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_BY_NAME), None)


def parse_split_from_directory_name(name: str) -> str | None:
    """Return the split that a directory `name` denotes: `valid` and `test_images` do, `line_test_2024` does not."""
    nouns = rf"{_NOUNS}|labels?|annot(ation)?s?|xmls?|jsons?|txts?|masks?"
    return SPLIT_BY_NAME.get(re.sub(nouns, "", _extract_letters(name)))


def is_split_list(file: Path) -> bool:
    """Return whether `file` is named like a list of one split's images, such as `val.txt`."""
    return file.suffix.lower() == ".txt" and file.stem.lower() in SPLIT_BY_NAME


def read_nonempty_lines(file: Path) -> list[str]:
    """Return the stripped, non-empty lines of the text `file`."""
    return [line.strip() for line in read_text(file).splitlines() if line.strip()]
