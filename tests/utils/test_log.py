"""Messages and progress. Each test has a separate process, because logging's configuration is global."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.station import wait_until

# A camera whose driver writes to descriptor 2 as a native library does, and whose faults are logged.
NOISY_CAMERA = """
import contextlib, os, numpy, flawline

class NoisyCamera(flawline.Source):
    live = True

    def read(self, stop):
        while not stop.wait(0.005):
            with contextlib.suppress(OSError):
                os.write(2, b"driver warning\\n")
            yield flawline.Frame(numpy.zeros((200, 200), "uint8"))
"""


def run_python(code):
    prelude = "import logging, sys\nimport flawline.utils.log\nlogger = logging.getLogger('flawline.module')\n"
    return subprocess.run([sys.executable, "-c", prelude + code], capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    ("setup", "expected_stdout", "expected_stderr"),
    [
        ("", "", "100% done\nWarning: slow\n"),
        ("logging.getLogger('flawline').setLevel(logging.WARNING)", "", "Warning: slow\n"),
        ("logging.basicConfig(format='%(levelname)s')", "", "INFO\nWARNING\n"),
        (
            "logging.getLogger('flawline').handlers = [logging.StreamHandler(sys.stdout)]",
            "100% done\nslow\n",
            "",
        ),
    ],
    ids=["default", "silenced", "not duplicated", "routed"],
)
def test_logger_is_visible_by_default_and_configurable(setup, expected_stdout, expected_stderr):
    process = run_python(f"{setup}\nlogger.info('100% done')\nlogger.warning('slow')")
    assert (process.stdout, process.stderr) == (expected_stdout, expected_stderr)


def test_stderr_handler_labels_messages_by_level():
    code = "logger.error('failed')\nlogger.warning('FAULT: no frame')\nlogger.error('ALARM: drift')"
    assert run_python(code).stderr == "Error: failed\nFAULT: no frame\nALARM: drift\n"


def test_progress_imports_rich_only_for_a_terminal():
    code = "from flawline.utils.progress import show_progress\nlist(show_progress(range(9), 'x'))\n"
    assert run_python(code + "print('rich' in sys.modules)").stdout == "False\n"


def test_progress_redraws_one_line_that_fits_the_terminal():
    code = (
        "import sys, time\nfrom flawline.utils.progress import show_progress\n"
        "frames_with_rich = 0\n"
        "for _ in show_progress(range(600), '[red]' + 'long ' * 30):\n"
        "    time.sleep(0.05)\n"
        "    frames_with_rich += 'rich.table' in sys.modules\n"
        "    if frames_with_rich > 20: break\n"
    )
    controller, terminal = pty.openpty()
    environment = os.environ | {"COLUMNS": "60", "NO_COLOR": "1", "TERM": "xterm"}
    subprocess.run([sys.executable, "-c", code], stderr=terminal, env=environment, check=True)
    os.close(terminal)
    output = os.read(controller, 4096).decode()
    os.close(controller)
    line = output.split("\r\x1b[2K")[1]
    assert "[red]long" in line
    assert len(line) < 60
    assert "\n" not in output


def test_stderr_writer_reports_dropped_messages_when_the_reader_resumes():
    from flawline.utils.stderr_writer import StderrWriter

    read_end, write_end = os.pipe()
    fill_descriptor(write_end)
    writer = StderrWriter(write_end, "ascii")
    os.close(write_end)
    for index in range(1500):
        writer.write(f"message {index} é\n")
    writer.close()
    with os.fdopen(read_end) as reader:
        lines = reader.read().lstrip("x").splitlines()
    kept_count = sum(line.startswith("message") for line in lines)
    assert 1000 <= kept_count < 1500
    assert f"Warning: standard error was blocked, and {1500 - kept_count} messages were dropped." in lines
    assert lines[-1] == "message 1499 \\xe9"


def fill_descriptor(descriptor):
    os.set_blocking(descriptor, False)
    for chunk_size in (4096, 1):
        with suppress(BlockingIOError):
            while True:
                os.write(descriptor, b"x" * chunk_size)
    os.set_blocking(descriptor, True)


@pytest.mark.parametrize("stderr_kind", ["full pipe shared with stdout", "full socket", "closed"])
def test_run_inspects_and_stops_whatever_the_state_of_stderr(stderr_kind, tmp_path):
    log_path = tmp_path / "log.jsonl"
    (tmp_path / "camera.py").write_text(NOISY_CAMERA)
    if stderr_kind == "full socket":  # as systemd connects a service to its journal
        read_end, write_end = (end.detach() for end in socket.socketpair())
    else:
        read_end, write_end = os.pipe()
    fill_descriptor(write_end)
    command = [sys.executable, "-m", "flawline", "run", "neu-det", "--backend", "onnxruntime", "--json"]
    command += ["--source", f"{tmp_path}/camera.py:NoisyCamera", "--save", log_path]
    if stderr_kind == "closed":
        command = ["sh", "-c", 'exec "$@" 2>&-', "sh", *command]
    stdout = write_end if stderr_kind == "full pipe shared with stdout" else subprocess.DEVNULL
    with subprocess.Popen(command, stdout=stdout, stderr=write_end) as station:
        try:
            wait_until(lambda: log_path.exists() and log_path.read_text().count("\n") >= 20)
            station.send_signal(signal.SIGTERM)
            assert station.wait(60) == 0
        finally:
            station.kill()
            os.close(read_end)
            os.close(write_end)
    *results, totals = map(json.loads, log_path.read_text().splitlines())
    assert totals["captured"] == sum(result["kind"] == "frame" for result in results)
    assert totals["inspected"] > 0
