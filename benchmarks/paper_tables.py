"""Trains, prunes, exports and measures the rows of one of the papers' tables. Repeat it to resume.

    python benchmarks/paper_tables.py yolo-rdp NEU-DET [--rows baseline] [--set pretrained=false]

With a CUDA GPU it takes the paper's settings, and otherwise the smaller budget in TABLES. A row that is not in --rows
shows its earlier result, or else the size and latency of its untrained network.
"""

import argparse
import shutil
from dataclasses import dataclass
from pathlib import Path

import tomllib
import torch

from flawline import Detector, FlawlineError
from flawline.artifacts.model_file import ModelFile
from flawline.artifacts.run_directory import RunDirectory
from flawline.data.run_dataset import prepare_dataset
from flawline.export import export
from flawline.export.onnx_export import build_model_info, to_onnx
from flawline.imaging.images import read_image
from flawline.inference.backends.registry import get_default_backend
from flawline.inference.benchmark import measure_median_latency
from flawline.models.backbones import has_pretrained_weights
from flawline.models.checkpoint import load_checkpoint
from flawline.prune import prune
from flawline.prune.importance import CRITERIA
from flawline.train import train
from flawline.train.model_init import build_initial_model
from flawline.train.settings import TrainSettings
from flawline.utils.files import compute_hash
from flawline.utils.system_info import describe_cpu

ROOT = Path(__file__).parents[1]
TIMING_SECONDS = 10


@dataclass(frozen=True)
class Table:
    """The rows of a table in a paper, with the name of the training recipe that they share."""

    recipe: str
    cpu_options: dict  # replaces the recipe
    rows: dict[str, dict]  # training options; "prune" names a method, and "of" the row that it prunes


REXNET = {"model": "yolov7-tiny", "backbone": "rexnet_100.nav_in1k"}
YOLO_ON_CPU = {"size": 224, "epochs": 14, "backbone": "mobilenetv4_conv_small.e2400_r224_in1k"}
RCNN_ON_CPU = {"size": 96, "epochs": 7, "width": 64}
TABLES = {
    "yolo-rdp": Table(
        "yolo-rdp",
        YOLO_ON_CPU,
        {
            "baseline": {"model": "yolov7-tiny"},
            "rexnet": REXNET,
            "slim-neck": REXNET | {"neck": "slim-pan"},
            "ddyhead": {"model": "yolo-rdp"},
            "pruned": {"of": "ddyhead", "prune": "slim"},
        },
    ),
    "criteria": Table(
        "yolo-rdp",
        {"model": "nano", "size": 96, "epochs": 8},
        {"unpruned": {}} | {method: {"of": "unpruned", "prune": method} for method in CRITERIA if method != "taylor"},
    ),
    "flf-rcnn": Table(
        "flf-rcnn",
        RCNN_ON_CPU,
        {
            "baseline": {"model": "faster-rcnn"},
            "aab-am": {"model": "faster-rcnn", "aab_am": True},
            "lsnet": {"model": "flf-rcnn"},
        },
    ),
    "frozen": Table(
        "flf-rcnn",
        RCNN_ON_CPU | {"model": "flf-rcnn"},
        {f"frozen-{stages}": {"freeze": stages} for stages in range(5)} | {"random": {"pretrained": False}},
    ),
}


class Experiment:
    """Runs the rows of `table` on `data` in `directory`, with `overrides` applied to every training recipe."""

    def __init__(self, table: Table, data: Path, directory: Path, uses_paper_budget: bool, overrides: dict) -> None:
        self._table = table
        self._data = data
        self._directory = directory
        self._uses_paper_budget = uses_paper_budget
        self._overrides = overrides
        self.dataset = prepare_dataset(data)

    def _get_training_options(self, name: str) -> tuple[Path | None, dict]:
        """Return the recipe and the options that train the row `name`."""
        options = self._table.rows[name] | self._overrides
        if options.get("pretrained") is False:
            options["freeze_statistics"] = False
        if self._uses_paper_budget:
            return ROOT / f"train/{self._table.recipe}.toml", options
        return None, self._table.cpu_options | options

    def run_row(self, name: str) -> None:
        """Train, prune and export the row `name`, or resume it."""
        row = self._table.rows[name]
        run = self._directory / name
        trained_row = row.get("of", name)
        recipe, options = self._get_training_options(trained_row)
        train(self._data, self._directory / trained_row, recipe=recipe, **options)
        if method := row.get("prune"):
            shutil.copytree(self._directory / trained_row / "train", run / "train", dirs_exist_ok=True)
            recipe = ROOT / "prune/yolo-rdp.toml" if self._uses_paper_budget else None
            # The recall gate is off, so that a row is reported even if a class is lost.
            # One control serves all methods, which get the same epochs.
            control = method == "slim" and (self._uses_paper_budget or self._table is TABLES["criteria"])
            channel_pruning_only = {"block_share": 0, "distil": False}
            prune(
                run,
                recipe=recipe,
                method=method,
                control=control,
                max_drop=100,
                max_recall_drop=1,
                **channel_pruning_only,
            )
        export(run, targets=["fp32"])

    def get_model_file(self, name: str) -> Path | None:
        """Return the FP32 file of the row `name`: trained or else untrained; None if it is yet to be pruned."""
        run = RunDirectory(self._directory / name)
        if run.export.load_completed():
            return run.export.directory / "fp32.onnx"
        if "prune" in self._table.rows[name]:
            return None  # its widths depend on training
        recipe, options = self._get_training_options(name)
        untrained = options | {"pretrained": False, "freeze": 0, "freeze_statistics": False, "weights": None}
        detection_model, _ = build_initial_model(self.dataset, TrainSettings.resolve(recipe, untrained), None)
        path = (
            self._directory.parent
            / "untrained"
            / f"{compute_hash(detection_model.config.model_dump_json().encode())}.onnx"
        )
        if not path.exists():
            model = to_onnx(detection_model)
            ModelFile.write(path, model, build_model_info(detection_model, model))
        return path

    def format_accuracy(self, name: str) -> str:
        """Return the table cells with the scores and the training budget of the row `name`."""
        run = RunDirectory(self._directory / name)
        if not (exported := run.export.load_completed()):
            return "not run | "
        training = run.require_training_record()
        pruning = run.prune.load_completed()
        scores = exported.result["targets"]["fp32"]
        backbone = load_checkpoint(run.get_latest_checkpoint()).network.config.architecture.backbone
        pretrained = training.inputs["settings"]["pretrained"] and has_pretrained_weights(backbone)
        extra = f" + {pruning.result['epochs']}" if pruning else ""
        budget = f"{training.result['epochs']}{extra} epochs, {'pretrained' if pretrained else 'random'} {backbone}"
        if control := pruning and pruning.result["control"]:
            budget += f"; unpruned control {format_scores(control)}"
        return f"{format_scores(scores)} | {budget}"


def format_scores(scores: dict) -> str:
    """Return mAP50 and mAP50-95 from `scores`, as percentages."""
    return f"{100 * scores['map50']:.1f} / {100 * scores['map']:.1f}"


def main() -> None:
    """Run the rows on the command line, and print the table as Markdown."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", nargs="*", help="the rows to train; all by default, none if it is left empty")
    parser.add_argument("--budget", choices=["paper", "cpu"], default="paper" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--set", action="append", default=[], help="a line of a training recipe")
    parser.add_argument("--work", type=Path, default=Path("runs/papers"))
    options = parser.parse_args()
    table = TABLES[options.table]
    if unknown := set(options.rows or ()) - table.rows.keys():
        parser.error(f"--rows {', '.join(unknown)}: choose from {', '.join(table.rows)}")
    directory = options.work / f"{options.data.resolve().name}-{options.table}-{options.budget}"
    experiment = Experiment(
        table, options.data, directory, options.budget == "paper", tomllib.loads("\n".join(options.set))
    )
    for name in table.rows if options.rows is None else options.rows:
        experiment.run_row(name)

    files = {name: experiment.get_model_file(name) for name in table.rows}
    detectors = {path: Detector(path, get_default_backend()) for path in files.values() if path}
    times = measure_median_latency(detectors, [read_image(experiment.dataset.get_split("val")[0].path)], TIMING_SECONDS)
    print(f"{describe_cpu()}, {next(iter(detectors.values())).backend}\n")
    print("| Row | Input | Parameters, M | GFLOPs | p50, ms | val mAP50 / mAP50-95 | Budget |\n" + "|---" * 7 + "|")
    for name, path in files.items():
        cost = " | | | "
        if path:
            info = detectors[path].info
            size = f"{info.input.width}×{info.input.height}"
            cost = f"{size} | {info.params / 1e6:.2f} | {info.gflops:.3g} | {times[path]:.3g}"
        print(f"| {name} | {cost} | {experiment.format_accuracy(name)} |")


if __name__ == "__main__":
    try:
        main()
    except FlawlineError as error:
        raise SystemExit(f"Error: {error}\nGive such settings with --set, and use another --work for them.") from error
