"""The doctor on fake boards: the system files that Jetson Linux writes, and the fake GPU."""

import sys
from pathlib import Path

import genicam
import pytest

from flawline import Detector, FlawlineError
from flawline.station import doctor
from flawline.utils import system_info
from tests.support.annotations import write_files

ORIN_FILES = {
    "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic, EABI: aarch64\n",
    "sys/firmware/devicetree/base/model": "NVIDIA Jetson Orin Nano Engineering Reference Developer Kit Super\0",
    "var/lib/nvpmodel/status": "pmode:0000 fmode:quiet",
    "etc/nvpmodel.conf": "# < POWER_MODEL ID=9 NAME=MAXN >\n< POWER_MODEL ID=0 NAME=15W >\n"
    "< POWER_MODEL ID=1 NAME=25W >\n< POWER_MODEL ID=2 NAME=MAXN_SUPER >\n",
    "sys/class/video4linux/video0/name": "vi-output, imx219 9-0010\n",
    "sys/class/video4linux/video1/name": "USB Camera\n",
    "sys/class/video4linux/video2/name": "USB Camera\n",
    "sys/class/video4linux/video2/index": "1\n",
    "dev/video0": "",
    "dev/video1": "",
    "tmp/argus_socket": "",
    "usr/lib/aarch64-linux-gnu/gstreamer-1.0/libgstnvarguscamerasrc.so": "",
}


@pytest.fixture
def write_system_files(tmp_path, monkeypatch):
    monkeypatch.setattr(system_info, "SYSTEM_ROOT", tmp_path / "root")
    monkeypatch.setattr(system_info.platform, "release", lambda: "6.8.0-generic")
    monkeypatch.setattr(doctor, "has_gstreamer", lambda: True)
    monkeypatch.setattr(doctor, "_BENCHMARK_DURATION_SECONDS", 0.01)
    monkeypatch.setattr("flawline.inference.benchmark._WARMUP_DURATION_SECONDS", 0.01)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.delenv("GENICAM_GENTL64_PATH", raising=False)
    return lambda files: write_files(tmp_path / "root", files)


def test_doctor_passes_and_benchmarks_a_machine_without_gpu(write_system_files, run_cli, monkeypatch):
    monkeypatch.setenv("GENICAM_GENTL64_PATH", str(Path(genicam.__file__).parent))
    outcome = run_cli("doctor", "--json")
    (report,) = outcome.json_lines
    assert (outcome.exit_code, report["faults"]) == (0, [])
    assert "pip install '.[tensorrt]'" in report["checks"]["tensorrt"]["fix"]
    assert "--source genicam:2" in report["checks"]["genicam"]["found"]
    assert report["self_test"]["fps"] > 0


def test_doctor_builds_checks_and_benchmarks_an_engine_on_jetson(write_system_files, fake_gpu, run_cli):
    write_system_files(ORIN_FILES)
    trt = fake_gpu()
    outcome = run_cli("doctor")
    assert (outcome.exit_code, trt.builds) == (0, 1)
    for expected in (
        "Developer Kit Super, JetPack 6, Jetson Linux 36.4.3",
        "15W. MAXN_SUPER is faster",
        "sudo nvpmodel -m 2",
        "12.6 on Stand-in GPU with 8 SMs",
        "--source csi:0 (vi-output, imx219 9-0010), --source 1 (USB Camera)\n",
        "FPS with tensorrt fp16, within 0.00 px",
    ):
        assert expected in outcome.stdout


def test_doctor_gives_a_fix_for_each_jetson_fault(write_system_files, run_cli, monkeypatch):
    write_system_files(
        {name: text for name, text in ORIN_FILES.items() if name not in ("dev/video1", "tmp/argus_socket")}
    )
    monkeypatch.setattr(doctor, "has_gstreamer", lambda: False)
    outcome = run_cli("doctor", "--json")
    fixes = {name: outcome.json_lines[0]["checks"][name]["fix"] for name in outcome.json_lines[0]["faults"]}
    assert outcome.exit_code == 1
    assert "python3-libnvinfer" in fixes["tensorrt"] and "python3-libnvinfer" in fixes["self_test"]
    assert "pip uninstall opencv-python-headless" in fixes["gstreamer"]
    assert "usermod -aG video" in fixes["cameras"] and "restart nvargus-daemon" in fixes["cameras"]


@pytest.mark.parametrize(
    ("missing", "advice"),
    [("video4linux", "jetson-io.py"), ("video0", "jetson-io.py"), ("nvarguscamerasrc", "nvidia-l4t-gstreamer")],
)
def test_doctor_names_what_a_csi_camera_lacks(missing, advice, write_system_files, run_cli):
    write_system_files({name: text for name, text in ORIN_FILES.items() if missing not in name})
    assert advice in run_cli("doctor", "--json", "--no-self-test").json_lines[0]["checks"]["cameras"]["fix"]


def test_self_test_fails_for_an_incorrect_cached_engine(write_system_files, fake_gpu, run_cli):
    write_system_files(ORIN_FILES)
    trt = fake_gpu()
    Detector("neu-det")
    trt.distort = lambda rows: rows[..., ::-1].copy()
    outcome = run_cli("doctor", "--json")
    assert (outcome.exit_code, outcome.json_lines[0]["faults"], trt.builds) == (1, ["self_test"], 1)


def test_detector_reports_an_unusable_gpu(write_system_files, capfd):
    Detector("neu-det")
    assert not capfd.readouterr().err
    write_system_files({"sys/class/drm/card0/device/vendor": "0x10de\n"})
    Detector("neu-det")
    assert "Running on the CPU, because tensorrt cannot be used" in capfd.readouterr().err
    write_system_files(ORIN_FILES)
    with pytest.raises(FlawlineError, match="`backend` onnxruntime"):
        Detector("neu-det")
    assert Detector("neu-det", "onnxruntime").backend.name == "onnxruntime"
