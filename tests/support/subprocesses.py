"""Runs commands in child processes that can be limited or killed. A fork server saves each PyTorch's import."""

import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from flawline import Detector
from flawline.cli import main
from flawline.models.torch_backend import TorchBackend

if sys.platform != "linux":
    pytest.skip("needs Linux's limits on a process", allow_module_level=True)
resource = pytest.importorskip("resource")

_fork_context = multiprocessing.get_context("forkserver")
_fork_context.set_forkserver_preload(
    ["pytest", "flawline.cli", "flawline.prune", "flawline.station.station", "onnxscript"]
)
_FILE_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir")


class ProcessResult(NamedTuple):
    exit_code: int
    output: str


def run_command(arguments, directory, *setup_functions, timeout_seconds=300):
    """Run `flawline` with `arguments` in `directory`. The child first calls the picklable `setup_functions`."""
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        child_arguments = list(map(str, arguments)), directory, dict(os.environ), log.name, setup_functions
        child = _fork_context.Process(target=_run_child, args=child_arguments)
        child.start()
        child.join(timeout_seconds)
        exit_code = child.exitcode
        child.kill()
        assert exit_code is not None, f"the command did not exit within {timeout_seconds} s"
        return ProcessResult(exit_code, log.read())


def _run_child(arguments, directory, environment, log, setup_functions):
    os.chdir(directory)
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    for setup in setup_functions:
        setup()
    main(arguments)


def limit_resources(megabytes, cpu_seconds):
    """Limit this process to `megabytes` beyond what it has already mapped, and to `cpu_seconds`."""
    max_data_bytes = psutil.Process().memory_info().data + (megabytes << 20)
    for kind, limit in ((resource.RLIMIT_DATA, max_data_bytes), (resource.RLIMIT_CPU, cpu_seconds)):
        resource.setrlimit(kind, (limit, limit))


def limit_file_size(max_bytes):
    """Make writes beyond `max_bytes` of a file fail in this process, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))


def hide_module(module):
    """Make the import of `module` fail in this process."""
    sys.modules[module] = None


def save_every_epoch():
    """Make the trainer validate and save after every epoch, however few steps it has."""
    sys.modules["flawline.train.trainer"]._VALIDATION_INTERVAL_STEPS = 1


def disable_onnx_timing():
    """Time pruning in PyTorch, as the fixture `pytorch_timing` does."""
    evaluation = sys.modules["flawline.prune.evaluation"]
    evaluation.build_onnx_detector = lambda network: Detector(TorchBackend(network))
    evaluation._TIMING_DURATION_SECONDS = 0.1


def kill_after(seconds):
    """Send SIGKILL to this process after `seconds`."""
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL))
    timer.daemon = True
    timer.start()


def kill_at_file_change(number, name="run"):
    """Kill this process just before file operation `number` in the directory `name`, which a timer would rarely hit."""
    changes = itertools.count(1)

    def audit_file_change(event, arguments):
        if event in _FILE_CHANGES and Path(str(arguments[0])).parts[:1] == (name,):
            count = next(changes)
            print("change", count, flush=True)
            if count == number:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit_file_change)
