"""The settings of an export recipe."""

from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from flawline.artifacts.model_file import EXPORT_TARGETS, ExportTarget
from flawline.utils.schema import Settings, StrictModel


class AccuracyTolerance(StrictModel):
    """The accuracy that a model file may lose against its checkpoint on the val split."""

    map: float = Field(
        default=0.01, ge=0, le=1, description="Largest drop in mAP50 and in mAP50-95; 0.01 is one point."
    )
    class_map: float = Field(
        default=0.05, ge=0, le=1, description="Largest drop in any one class's mAP50; 0.01 is one point."
    )
    verdicts: float = Field(
        default=0.03, ge=0, le=1, description="Fraction of val images that may change verdict; one image always may."
    )


class ExportSettings(Settings):
    """The files that `export` writes, and the accuracy tolerance of each precision."""

    targets: tuple[ExportTarget, ...] = Field(
        default=EXPORT_TARGETS, description="The model files to write; fp32 is always written."
    )
    calibration_images: int = Field(
        default=128, gt=0, description="Maximum number of training images for INT8 calibration."
    )
    anomaly: bool = Field(
        default=True, description="Give a detector an anomaly score for unknown defects, if it has enough good parts."
    )
    fp32: AccuracyTolerance = Field(
        default=AccuracyTolerance(map=0.001), description="Tolerance of the FP32 file; beyond it, the export fails."
    )
    fp16: AccuracyTolerance = Field(
        default=AccuracyTolerance(map=0.005), description="Tolerance of the FP16 file; beyond it, the file is rejected."
    )
    wide: AccuracyTolerance = Field(
        default=AccuracyTolerance(map=0.05, class_map=0.15),
        description="Tolerance of a tiled model's full-width input against its tiles; beyond it, tiles are used.",
    )
    bf16: AccuracyTolerance = Field(
        default=AccuracyTolerance(), description="Tolerance for running the FP32 file in bf16 on a CPU that has it."
    )
    int8: AccuracyTolerance = Field(
        default=AccuracyTolerance(), description="Tolerance of each INT8 file; beyond it, the file is rejected."
    )

    @field_validator("fp32", "fp16", "wide", mode="before")
    @classmethod
    def _merge_field_default(cls, table: Any, field: ValidationInfo) -> Any:
        """Fill the keys that `table` omits from the default of `field`, which differs from `AccuracyTolerance()`."""
        default = cls.model_fields[str(field.field_name)].default
        return default.model_dump() | table if isinstance(table, dict) else table
