"""Trains the variants of a plan over several seeds, and prints paired differences. Repeat the command to resume.

    python benchmarks/experiments.py PLAN.toml --data-root DATA [--processes 4 --streams 4]

Each table of the plan is a variant. Scores are on val, from the final weights, since the best epoch's score is biased.

    [baseline]
    data = "neu-det"        # below --data-root
    seeds = [0, 1, 2]

    [larger]
    base = "baseline"       # inherits its keys, and is compared with it seed by seed
    train = { size = 320 }  # any setting of a training recipe
    teachers = ["large"]    # other variants; all of their seeds teach

    [pruned]
    source = "baseline"     # prunes that variant's run of the same seed, or else of its first
    prune = { speedup = 2 }
    control = false         # true trains the unpruned control in its place

One small model leaves a GPU mostly idle, and processes are only time-sliced on it. Each process therefore trains
`--streams` models at once, on separate CUDA streams.
"""

import argparse
import json
import multiprocessing
import queue
import shutil
import threading
import time
import traceback
from collections import deque
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tomllib

RESULT_FILE = "experiment.json"
DEFINITION_FILE = "definition.json"
WORKER_POLL_SECONDS = 10


class Job(NamedTuple):
    """One variant at one seed, with the runs that it depends on."""

    run_directory: Path
    data: Path
    variant: dict
    seed: int
    source_run: Path | None
    teacher_runs: list[Path]


class RoundRobinLock:
    """Lets one thread run at a time, in order of arrival: a CUDA graph cannot be captured beside other work."""

    def __init__(self):
        self._waiting = deque()
        self._changed = threading.Condition()

    def acquire(self):
        """Wait until the calling thread is first in the queue."""
        with self._changed:
            self._waiting.append(threading.get_ident())
            self._changed.wait_for(lambda: self._waiting[0] == threading.get_ident())

    def release(self):
        """Pass the lock to the next thread in the queue."""
        with self._changed:
            self._waiting.popleft()
            self._changed.notify_all()

    @contextmanager
    def hold(self):
        """Hold the lock for the duration of a `with` block."""
        self.acquire()
        try:
            yield
        finally:
            self.release()


def load_plan(path: Path) -> dict[str, dict]:
    """Return the variants in the TOML file `path`, each with the keys that it inherits."""
    variants = {}
    for name, variant in tomllib.loads(path.read_text()).items():
        parent = variants.get(variant.get("base") or variant.get("source"), {})
        if "base" not in variant:
            parent = {key: parent[key] for key in ("data", "seeds") if key in parent}
        variants[name] = merge_tables({"train": {}, "prune": {}} | parent, variant)
    return variants


def merge_tables(base: dict, overrides: dict) -> dict:
    """Return a copy of `base` that is updated with `overrides`, recursively for nested tables."""
    return base | {
        key: merge_tables(base.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in overrides.items()
    }


def build_definition(variants: dict[str, dict], name: str) -> dict:
    """Return all that a run of the variant `name` depends on, including its source and teachers in `variants`."""
    variant = variants[name]
    definition = {key: variant.get(key) for key in ("data", "train", "prune", "control")}
    definition["source"] = build_definition(variants, variant["source"]) if "source" in variant else None
    definition["teachers"] = [
        build_definition(variants, teacher) | {"seeds": variants[teacher]["seeds"]}
        for teacher in variant.get("teachers", [])
    ]
    return definition


def record_definitions(variants: dict[str, dict], work_directory: Path) -> None:
    """Store the definition of each of `variants` in `work_directory`. Exit if one has runs of another definition."""
    for name in variants:
        definition = build_definition(variants, name)
        directory = work_directory / name
        path = directory / DEFINITION_FILE
        has_runs = any(child.is_dir() for child in directory.glob("*"))
        if has_runs and path.exists() and json.loads(path.read_text()) != definition:
            raise SystemExit(f"The variant {name} has changed since its runs. Rename it, or delete {directory}.")
        directory.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(definition))


def list_jobs(variants: dict[str, dict], data_root: Path, work_directory: Path) -> list[Job]:
    """Return one job for each variant and seed."""
    jobs = []
    for name, variant in variants.items():
        teachers = [
            work_directory / teacher / str(seed)
            for teacher in variant.get("teachers", [])
            for seed in variants[teacher]["seeds"]
        ]
        for seed in variant["seeds"]:
            source = None
            if "source" in variant:
                source_seeds = variants[variant["source"]]["seeds"]
                source = work_directory / variant["source"] / str(seed if seed in source_seeds else source_seeds[0])
            jobs.append(
                Job(work_directory / name / str(seed), data_root / variant["data"], variant, seed, source, teachers)
            )
    return sorted(jobs, key=lambda job: job.seed)  # so that an interrupted plan has complete pairs


def run_job(job: Job) -> None:
    """Train or prune as `job` says, and store the scores of the final weights in its run directory."""
    from flawline.artifacts.run_directory import RunDirectory
    from flawline.data.run_dataset import load_run_dataset
    from flawline.models.checkpoint import load_checkpoint
    from flawline.models.flops import count_macs
    from flawline.prune.settings import PruneSettings
    from flawline.prune.stage import Pruning, resolve_inputs
    from flawline.train import train
    from flawline.train.device import open_device_context
    from flawline.train.trainer import LAST_CHECKPOINT
    from flawline.train.validation import validate_model

    run = RunDirectory(job.run_directory)
    start_time = time.monotonic()
    if job.source_run:
        shutil.copytree(RunDirectory(job.source_run).train.directory, run.train.directory, dirs_exist_ok=True)
    else:
        train(job.data, run.directory, seed=job.seed, teacher=job.teacher_runs, **job.variant["train"])
    dataset = load_run_dataset(run)
    with open_device_context("auto") as device_context:
        output_directory = run.train.directory
        if job.source_run:
            # This leaves out the latency comparison of `prune`, which concurrent jobs would distort.
            settings = PruneSettings.resolve(
                None, job.variant["prune"] | {"teacher": job.teacher_runs, "seed": job.seed}
            )
            settings, inputs = resolve_inputs(run, dataset, settings)
            pruning = Pruning(run, dataset, settings, device_context)
            is_control = job.variant.get("control")
            checkpoint, _ = pruning.fit_control() if is_control else pruning.fit_pruned_model(inputs)
            output_directory = checkpoint.parent
        model = load_checkpoint(output_directory / LAST_CHECKPOINT).network.to(device_context.device)
        metrics = validate_model(model, dataset.get_split("val"))
        gflops = 2 * sum(count_macs(model).values()) / 1e9
    result = {
        "map50": 100 * metrics.map50,
        "map": 100 * metrics.map,
        "gflops": gflops,
        "per_class": {name: round(100 * class_metrics.map50, 1) for name, class_metrics in metrics.per_class.items()},
        "seconds": round(time.monotonic() - start_time),
    }
    (run.directory / RESULT_FILE).write_text(json.dumps(result))


def serve_jobs(pending_jobs, finished_runs, stream_count: int) -> None:
    """Run the jobs from the queue `pending_jobs` on `stream_count` threads, which switch after every step."""
    from flawline.train import dataloader, trainer
    from flawline.train.train_state import TrainState

    lock = RoundRobinLock()
    run_step = TrainState.step

    def run_step_and_yield(*arguments):
        """Run one training step with `arguments`, and then let the other threads run one each."""
        loss = run_step(*arguments)
        lock.release()
        lock.acquire()
        return loss

    def run_pending_jobs():
        """Run jobs until the queue gives None. A failed job is printed, and has no result file."""
        while job := pending_jobs.get():
            with lock.hold():
                try:
                    run_job(job)
                except Exception:
                    traceback.print_exc()
            finished_runs.put(job.run_directory)

    TrainState.step = run_step_and_yield
    trainer._CUDA_GRAPH_VALIDATION_INTERVAL_STEPS = 3000  # validation stalls every stream of the process
    dataloader._MAX_WORKERS = max(dataloader._MAX_WORKERS // stream_count, 2)
    threads = [threading.Thread(target=run_pending_jobs) for _ in range(stream_count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def has_result(run_directory: Path) -> bool:
    """Return whether the job in `run_directory` has finished."""
    return (run_directory / RESULT_FILE).exists()


def wait_for_finished_run(finished_runs, processes: list) -> Path:
    """Return the next run directory from the queue `finished_runs`. Exit if one of the worker `processes` dies."""
    while all(process.is_alive() for process in processes):
        with suppress(queue.Empty):
            return finished_runs.get(timeout=WORKER_POLL_SECONDS)
    for process in processes:
        process.terminate()
    raise SystemExit("A worker process died, possibly for lack of memory. Repeat the command to resume.")


def run_jobs(jobs: list[Job], process_count: int, stream_count: int) -> None:
    """Run each of `jobs` that has no result yet, once its source and teachers have theirs."""
    waiting_jobs = [job for job in jobs if not has_result(job.run_directory)]
    if not waiting_jobs:
        return
    context = multiprocessing.get_context("spawn")
    pending_jobs = context.Queue()
    finished_runs = context.Queue()
    arguments = pending_jobs, finished_runs, stream_count
    processes = [context.Process(target=serve_jobs, args=arguments) for _ in range(process_count)]
    for process in processes:
        process.start()
    running_count = 0
    while True:
        for job in list(waiting_jobs):
            if all(has_result(run) for run in (job.source_run, *job.teacher_runs) if run):
                waiting_jobs.remove(job)
                pending_jobs.put(job)
                running_count += 1
        if not running_count:
            break
        run_directory = wait_for_finished_run(finished_runs, processes)
        running_count -= 1
        outcome = "finished" if has_result(run_directory) else "FAILED"
        print(f"{run_directory} {outcome}; {running_count + len(waiting_jobs)} jobs left", flush=True)
    for _ in range(process_count * stream_count):
        pending_jobs.put(None)
    for process in processes:
        process.join()


def print_table(variants: dict[str, dict], work_directory: Path) -> None:
    """Print each variant's mean scores, and its paired differences from its base, with their standard errors."""
    results = {
        name: {
            path.parent.name: json.loads(path.read_text()) for path in work_directory.glob(f"{name}/*/{RESULT_FILE}")
        }
        for name in variants
    }
    print("| Variant | Seeds | GFLOPs | mAP50 | mAP50-95 | Against | Δ mAP50 | Δ mAP50-95 |\n" + "|---" * 8 + "|")
    for name, by_seed in results.items():
        if not by_seed:
            continue
        gflops, map50, map50_95 = (
            np.mean([row[key] for row in by_seed.values()]) for key in ("gflops", "map50", "map")
        )
        cells = [name, str(len(by_seed)), f"{gflops:.3f}", f"{map50:.1f}", f"{map50_95:.1f}"]
        base = variants[name].get("base") or variants[name].get("source")
        if shared_seeds := by_seed.keys() & results.get(base, {}).keys():
            cells.append(base)
            for key in ("map50", "map"):
                differences = [by_seed[seed][key] - results[base][seed][key] for seed in shared_seeds]
                cells.append(format_mean(differences))
        print(f"| {' | '.join(cells)} |")


def format_mean(values: list[float]) -> str:
    """Return the signed mean of `values`, with its standard error if there are several."""
    if len(values) == 1:
        return f"{values[0]:+.1f}"
    return f"{np.mean(values):+.1f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.1f}"


def main() -> None:
    """Run the plan on the command line, and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--data-root", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--streams", type=int, default=1, help="models that each process trains at once, on a GPU")
    parser.add_argument("--table", action="store_true", help="print the results so far, and train nothing")
    options = parser.parse_args()
    variants = load_plan(options.plan)
    record_definitions(variants, options.work)
    if not options.table:
        run_jobs(list_jobs(variants, options.data_root, options.work), options.processes, options.streams)
    print_table(variants, options.work)


if __name__ == "__main__":
    main()
