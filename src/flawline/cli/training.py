"""The commands that make a model: demo, check, train, prune, export and models."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flawline.cli.common import (
    CleanOption,
    DataOverrideOption,
    DatasetRecipeOption,
    DataSourcesArgument,
    DeviceOption,
    FormatOption,
    JsonOption,
    RecipeOption,
    RunDirectoryArgument,
    print_result,
)
from flawline.cli.evaluation import format_benchmark
from flawline.utils.errors import FlawlineError
from flawline.utils.limits import MAX_CLASSES
from flawline.utils.tables import format_table


def demo(
    out: Annotated[Path, Option(help="The directory for the sample, the run and the video.")] = Path("runs/demo"),
    epochs: Annotated[int, Option(min=1)] = 10,
    no_pretrained: Annotated[bool, Option("--no-pretrained", help="Do without the model hub.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Train, prune, export and inspect, on a synthetic sample."""
    from flawline.demo import run_demo

    result = run_demo(out, epochs=epochs, no_pretrained=no_pretrained)
    print_result(result, as_json, format_benchmark(result))


def check(
    data: DataSourcesArgument,
    clean: CleanOption = None,
    format: FormatOption = None,
    recipe: DatasetRecipeOption = None,
    report: Annotated[Path | None, Option(help="The HTML report; by default runs/check/NAME.html.")] = None,
    anchors: Annotated[bool, Option("--anchors", help="Show the anchor ratios that fit the boxes.")] = False,
    ratio_count: Annotated[int | None, Option(help="Anchor ratios to fit and show; 5 by default.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Report the errors and the statistics of a data set."""
    from flawline.report.dataset_check import check_data, write_check_report
    from flawline.report.report_file import check_report_path

    check_report_path(report)
    anchors = anchors or (recipe is not None and _uses_anchors(recipe))
    statistics = check_data(
        data, clean=clean or (), format=format, recipe=recipe, anchors=anchors, ratio_count=ratio_count
    )
    if as_json:
        print_result(statistics.to_json(), as_json)
    else:
        print_result(None, as_json, str(statistics))
    default_path = Path("runs/check", f"{data[0].resolve().name}.html")
    write_check_report(statistics, report or default_path, is_required=report is not None)


def train(
    data: DataSourcesArgument,
    out: Annotated[Path, Option(help="The run directory to make, or to resume.")],
    task: Annotated[str | None, Option(help="detect or anomaly; by default what the data allows.")] = None,
    model: Annotated[str | None, Option(help="A name from `flawline models`; nano by default.")] = None,
    epochs: Annotated[int | None, Option(help="By default it follows from the number of images.")] = None,
    minutes: Annotated[float | None, Option(help="Fit the whole schedule into this time.")] = None,
    size: Annotated[int | None, Option(help="The input's long side, a multiple of 32; by default the data's.")] = None,
    tiling: Annotated[
        bool | None, Option(help="Split frames into tiles of --size; by default the data decides.")
    ] = None,
    batch: Annotated[int | None, Option(help="Images a step, over all GPUs; 16 by default, or 8 parts.")] = None,
    device: DeviceOption = None,
    seed: int | None = None,
    recipe: RecipeOption = None,
    clean: CleanOption = None,
    format: FormatOption = None,
    backbone: Annotated[
        str | None, Option(help="A timm model, elan-tiny or lsnet-t, -s, -b, instead of the model's own.")
    ] = None,
    weights: Annotated[Path | None, Option(help="The backbone's pretrained weights, instead of the hub's.")] = None,
    no_pretrained: Annotated[bool, Option("--no-pretrained", help="Start from random weights.")] = False,
    start_from: Annotated[str | None, Option(help="Fine-tune this run, checkpoint or packaged model.")] = None,
    teacher: Annotated[
        list[Path] | None, Option(help="A trained run to distil from. Repeat it for an ensemble.")
    ] = None,
    aab_am: Annotated[bool | None, Option(help="Fit the anchors' ratios to the data; on for flf-rcnn.")] = None,
    freeze: Annotated[int | None, Option(help="Hold the backbone's first stages, 1 to 4, as they are.")] = None,
    unfreeze: Annotated[bool | None, Option(help="Release them one by one, over the first half.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a different training in --out.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Train a detector, or an anomaly model from good parts, or resume."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    from flawline.train import train

    print_result(train(**options), as_json)


def prune(
    run: RunDirectoryArgument,
    speedup: Annotated[float | None, Option(help="Multiply-adds before ÷ after; 1.5 by default.")] = None,
    fps: Annotated[float | None, Option(help="Instead of --speedup: prune just enough for this frame rate.")] = None,
    profile: Annotated[Path | None, Option(help="With --fps: a file that `bench` saved on another device.")] = None,
    max_drop: Annotated[float | None, Option(help="Fail if val mAP50 falls by more points; 10 by default.")] = None,
    method: Annotated[
        str | None, Option(help="slim (default), taylor, group-slim, group-sl, l1, lamp or group-norm.")
    ] = None,
    align: Annotated[int | None, Option(help="Prune widths to multiples of this; 16 by default.")] = None,
    minutes: Annotated[float | None, Option(help="Fit sparsity training and fine-tuning into this time.")] = None,
    sparsity_epochs: Annotated[int | None, Option(help="By default a fifth of the training's.")] = None,
    finetune_epochs: Annotated[int | None, Option(help="By default 30% of the training's.")] = None,
    teacher: Annotated[
        list[Path] | None, Option(help="A trained run to distil from. Repeat it for an ensemble.")
    ] = None,
    control: Annotated[bool | None, Option(help="Also give an unpruned copy the same extra epochs.")] = None,
    device: DeviceOption = None,
    data: DataOverrideOption = None,
    recipe: RecipeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove channels from a trained model, and fine-tune it."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    from flawline.prune import prune

    print_result(prune(**options), as_json)


def export(
    run: Annotated[
        str, Argument(help="A directory that `flawline train` made; with --frame-size, also a model file or neu-det.")
    ],
    data: DataOverrideOption = None,
    recipe: RecipeOption = None,
    frame_size: Annotated[
        str | None,
        Option(metavar="WIDTHxHEIGHT", help="Write one graph from raw frames of this size to verdict and boxes."),
    ] = None,
    out: Annotated[Path | None, Option(help="With --frame-size: the .onnx file to write.")] = None,
    frame_channels: Annotated[
        int | None, Option(help="With --frame-size: 1 (grey), 3 (BGR) or 4 (BGRA); by default the model's.")
    ] = None,
    scale: Annotated[
        str | None, Option(help="With --frame-size: resize, if it shows the training scene at another resolution.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a model file for each target, and check each against the checkpoint."""
    if frame_size is not None:
        size = _parse_frame_size(frame_size)
        if out is None:
            raise FlawlineError("--frame-size needs the file to write. Add --out FILE.onnx.")
        if data or recipe:
            raise FlawlineError("--data and --recipe are for the run's model files. Export those without --frame-size.")
        from flawline.export import export_self_contained

        print_result(export_self_contained(run, out, size, frame_channels=frame_channels, scale=scale), as_json)
        return
    if (out, frame_channels, scale) != (None, None, None):
        raise FlawlineError("--out, --frame-channels and --scale describe a self-contained graph. Add --frame-size.")
    from flawline.export.stage import UnfitModelError, export

    try:
        result = export(run, data=data, recipe=recipe)
    except UnfitModelError as error:
        print_result(error.result, as_json)
        raise
    print_result(result, as_json)


def models(
    classes: Annotated[int, Option(min=1, max=MAX_CLASSES)] = 6,
    size: Annotated[int, Option(help="The side of a colour input, a multiple of 32.")] = 640,
    as_json: JsonOption = False,
) -> None:
    """List the named models with their cost, at their largest: with every pyramid level."""
    from flawline.train.catalog import list_models

    records = list_models(classes, size)
    rows = [(record["name"], f"{record['params'] / 1e6:.2f}", f"{record['gflops']:.2f}") for record in records]
    print_result(records, as_json, format_table(("model", "parameters (M)", "GFLOPs"), rows, text_column=0))


def _parse_frame_size(text: str) -> tuple[int, int]:
    """Return the width and height in `text`, such as 2048x1000."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*[xX×]\s*(\d{1,9})\s*", text)
    if not match:
        raise FlawlineError(f"--frame-size {text} must be WIDTHxHEIGHT in pixels, such as 2048x1000.")
    return int(match[1]), int(match[2])


def _uses_anchors(recipe_path: Path) -> bool:
    """Return whether the training recipe at `recipe_path` selects a model that has anchors."""
    from flawline.data.settings import PartialRecipe
    from flawline.models.config import MODELS

    recipe = PartialRecipe.resolve(recipe_path, {})
    architecture = MODELS.get(recipe.model or "")
    head = recipe.head or (architecture.head if architecture else None)
    if recipe.aab_am or head is None:
        return bool(recipe.aab_am)
    if not find_spec("torch"):  # the heads need it, and without it no model can be trained here
        return False
    from flawline.models.heads import HEADS

    return head in HEADS and HEADS[head].USES_ANCHORS
