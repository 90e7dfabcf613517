"""Synthetic 12-bit strips with masks, from training to the camera loop."""

import cv2
import numpy as np

from flawline import Detector
from flawline.export import export
from flawline.train import train
from tests.support.annotations import write_files


def make_strip(seed, spot=None, width=640):
    image = np.random.default_rng(seed).normal(2000, 3, (64, width))
    mask = np.zeros((64, width), np.uint8)
    if spot:
        cv2.circle(mask, spot, 8, 255, -1)
    return (image - 0.1 * mask).astype(np.uint16), mask


def test_tiled_model_detects_faint_spot_in_wider_strip(run_cli, tmp_path):
    files = {f"良品/{seed}.png": make_strip(seed)[0] for seed in range(100, 105)}
    for seed in range(20):
        files[f"긁힘 é/{seed}.tif"], files[f"masks/{seed}.png"] = make_strip(seed, (20 + 31 * seed, 12 + 2 * seed))
    data = write_files(tmp_path / "钢板", files)
    run = tmp_path / "运行 é"
    (tmp_path / "r.toml").write_text('dataset.rename.defect = "划痕 긁힘 é"', "utf-8")
    options = {"tiling": True, "size": 96, "epochs": 30, "batch": 8, "device": "cpu"}
    result = train(data, run, start_from="neu-det", recipe=tmp_path / "r.toml", **options)
    assert result["input_reason"].startswith("Tiling")
    assert len(export(run, targets=["fp32"])["layouts"]) == 2

    for model in (run, run / "train/best.safetensors"):
        detections = Detector(model)(make_strip(200, (1000, 30), width=1500)[0])
        np.testing.assert_allclose(detections.boxes, [[992, 22, 1009, 39]], atol=5)
        assert list(detections.labels) == ["划痕 긁힘 é"]
    (scores,) = run_cli("eval", run, data, "--json").json_lines
    assert (scores["missed"]["count"], scores["flagged"]["count"]) == (0, 0)
    assert run_cli("run", run, "--json").json_lines[-1]["verdicts"] == {"PASS": 1, "REJECT": 4}
