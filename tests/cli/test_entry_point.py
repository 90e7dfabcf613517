import json
import subprocess
import sys

import pytest

from flawline import Detector, FlawlineError
from flawline.utils.redaction import redact_credentials
from flawline.utils.tables import format_table

# C buffers a printf until the process exits.
NOISY_SOURCE = """
import ctypes, os
import numpy as np
from flawline import Frame, Source

class Camera(Source):
    def read(self, stop):
        ctypes.CDLL(None).printf(b"GST_ARGUS: buffered\\\\n")
        os.write(1, b"CONSUMER: unbuffered\\\\n")
        yield Frame(np.zeros((8, 8), np.uint8))
"""
ADDRESSES = [
    "rtsp://user:s3cret@camera/line",
    "rtsp://user:s3cret s3cret/?#@s3cret@camera/line",
    "rtsp//user:s3cret@camera/line",
    "rtsp:/user:s3cret s3cret@camera/line",
    "rstp:/user:s3cret@camera/line",
    "user:s3cret@camera/line",
    "http://camera/video?loginuse=admin&loginpas=s3cret",
    "http://camera/video?auth=s3cret",
    "http://camera/video?u=admin&p=s3cret&s3cret",
    "rtsp://camera/user=admin_password=s3cret&s3cret_channel=1",
    "rtspsrc user-pw='s3cret s3cret' ! fakesink",
]


@pytest.mark.parametrize("redirection", ["", "2>&-"])
def test_main_keeps_native_output_out_of_json(redirection, tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY_SOURCE)
    command = [sys.executable, "-m", "flawline", "record", "--source", "noisy.py:Camera", "--out", "frames", "--json"]
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    result = subprocess.run([*shell, *command], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["saved"] == 1
    assert redirection or ("GST_ARGUS" in result.stderr and "CONSUMER" in result.stderr)


@pytest.mark.parametrize("arguments", [["-h"], ["run", "-h"]])
def test_main_prints_usage_for_short_help_option(arguments, run_cli):
    result = run_cli(*arguments)
    assert result.exit_code == 0
    assert result.stdout.startswith("Usage:")


@pytest.mark.parametrize("address", ADDRESSES)
@pytest.mark.parametrize("command", ["", "run neu-det", "predict neu-det", "check", "bench"])
def test_main_redacts_password_in_misplaced_address(command, address, run_cli):
    result = run_cli(*command.split(), address)
    assert result.exit_code == 2
    assert "***" in result.stderr
    assert "s3cret" not in result.stderr + result.stdout


@pytest.mark.parametrize(
    "text", ["Cannot read data/http/icon@2x.png: denied.", r"C:\data\icon@2x.png", "Did you mean 'a'? Give size=2."]
)
def test_redact_credentials_keeps_other_text(text):
    assert redact_credentials(text) == text


def test_main_rewrites_parameter_names_as_options(run_cli):
    with pytest.raises(FlawlineError, match=r"^`backend` 'magic'"):
        Detector("neu-det", "magic")
    assert run_cli("bench", "neu-det", "--backend", "magic").stderr.startswith("Error: --backend 'magic'")


def test_format_table_keeps_markup_and_long_text():
    name = "[bold]pit[/] :smile: " + "x" * 200
    assert format_table(("boxes", "class"), [("7", name)]) == f"boxes  class\n    7  {name}"
