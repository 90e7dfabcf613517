"""The `[dataset]` table of a recipe."""

import re
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, field_validator

from flawline.utils.schema import Settings, StrictModel


class DatasetSettings(StrictModel):
    """The settings that control how a data set is read and split."""

    format: str | None = Field(
        default=None, description="The only label format to read, such as voc, coco or yolo; by default, all are read."
    )
    clean: tuple[Path, ...] = Field(
        default=(), description="Further directories of good parts, relative to the data set or the working directory."
    )
    rename: dict[str, str] = Field(
        default={}, description="New class names by old name; classes that get the same name are merged."
    )
    ignore: tuple[str, ...] = Field(
        default=(), description="Classes whose boxes are dropped; an image that has no other box is left out."
    )
    lot: re.Pattern[str] | None = Field(
        default=None,
        description="A regular expression that finds the coil or lot in an image's path, so that each lot stays in "
        "one split; by default, images are not grouped by lot.",
    )

    @field_validator("rename")
    @classmethod
    def _check_class_names(cls, rename: dict[str, str]) -> dict[str, str]:
        """Return `rename`, or raise if it maps a class to a blank name."""
        if not all(name.strip() for name in rename.values()):
            raise ValueError("a class needs a name; to drop one, list it under `ignore`")
        return rename

    def apply_overrides(self, recipe: Path | None, **options: Any) -> "DatasetSettings":
        """Return these settings, or those of the TOML file `recipe`, with the non-empty `options` applied.

        It serves the commands that read data without training on it.
        """
        base = PartialRecipe.resolve(recipe, {}).dataset if recipe else self
        return base.model_copy(update={name: value for name, value in options.items() if value})


class PartialRecipe(Settings):
    """What commands other than `train` read of a training recipe. Only `train` validates the rest."""

    model_config = ConfigDict(extra="ignore")
    dataset: DatasetSettings = DatasetSettings()
    model: str | None = None
    head: str | None = None
    aab_am: bool = False
