"""Runs Ultralytics, the baseline, in an environment of its own, since it is under the AGPL."""

import json
import os
import subprocess
import sys
import venv
from contextlib import ExitStack
from pathlib import Path

PACKAGES = ["ultralytics", "sahi", "onnx", "onnxslim", "onnxscript", "onnxruntime", "openvino", "nncf"]
BACKENDS = ("onnxruntime", "openvino", "openvino-int8")


def install_baseline_python(work_directory: Path) -> Path:
    """Install the baselines below `work_directory` unless they are there, and return that environment's Python."""
    python = work_directory / "venv/bin/python"
    marker = work_directory / "installed"
    if not marker.exists() or marker.read_text().split() != PACKAGES:
        print(f"Installing the baselines into {work_directory / 'venv'}", file=sys.stderr)
        venv.create(work_directory / "venv", with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PACKAGES], check=True)
        subprocess.run([python, "-m", "pip", "uninstall", "-qy", "openvino-telemetry"], check=True)
        marker.write_text(" ".join(PACKAGES))
    return python


def get_baseline_environment(work_directory: Path) -> dict[str, str]:
    """Return environment variables that keep the baselines offline, with their settings in `work_directory`."""
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "ORT_DISABLE_TELEMETRY": "1"}
    return os.environ | offline | {"YOLO_CONFIG_DIR": str(work_directory)}


class BaselineProcess:
    """A worker process that runs the baseline configuration `job` below `work_directory`, until `stack` closes."""

    def __init__(self, work_directory: Path, job: dict, stack: ExitStack) -> None:
        self.directory = work_directory / job["directory"]
        self.directory.mkdir(parents=True, exist_ok=True)
        self.size = job["size"]
        self._log = self.directory / "{model}-{backend}.log".format(**job)
        process = subprocess.Popen(
            [install_baseline_python(work_directory), Path(__file__).absolute().with_name("baseline_worker.py")],
            cwd=self.directory,
            env=get_baseline_environment(work_directory),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(self._log.open("w")),
            text=True,
        )
        self._process = stack.enter_context(process)
        self.first_response = self.send_request(job)

    def send_request(self, request: object = None) -> object:
        """Send `request` to the worker as JSON, and return its response."""
        print(json.dumps(request), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("answer "):  # the rest is the libraries' log output
                return json.loads(line.removeprefix("answer "))
        raise SystemExit(f"The baseline failed. See {self._log}")
