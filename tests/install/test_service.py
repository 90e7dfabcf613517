"""The systemd unit, without systemd: its command is expanded as systemd.service(5) describes."""

import re
import shlex
import subprocess
from pathlib import Path

UNIT = (Path(__file__).parents[2] / "runtime/flawline@.service").read_text()


def test_service_command_sees_the_login_profile_and_keeps_its_process_id(tmp_path):
    program = tmp_path / "flawline/.venv/bin/flawline"
    program.parent.mkdir(parents=True)
    program.write_text('#!/bin/sh\nprintf "%s\\n" "$$" "$GENICAM_GENTL64_PATH" "$@"\n')
    program.chmod(0o755)
    (tmp_path / ".profile").write_text("export GENICAM_GENTL64_PATH=/opt/camera\n")
    pipeline = 'v4l2src name="$a" ! jpegdec'
    variables = {"${MODEL}": "a.onnx", "${SOURCE}": pipeline, "${STATION}": "s.toml"}
    words = shlex.split(re.search(r"^ExecStart=(.+)", UNIT, re.MULTILINE)[1])
    command = [variables.get(word, word.replace("$$", "$").replace("/home/%i", str(tmp_path))) for word in words]
    with subprocess.Popen(command, env={"HOME": str(tmp_path)}, stdout=subprocess.PIPE, text=True) as process:
        lines = process.stdout.read().splitlines()
    assert lines[-8:] == [str(process.pid), "/opt/camera", "run", "a.onnx", "--source", pipeline, "--station", "s.toml"]


def test_service_may_bind_the_modbus_port():
    assert re.search(r"^AmbientCapabilities=CAP_NET_BIND_SERVICE$", UNIT, re.MULTILINE)
