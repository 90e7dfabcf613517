import sys

import cv2
import numpy as np
import pytest

from flawline.utils import memory


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
@pytest.mark.parametrize(
    "allocate",
    [lambda: np.empty(1 << 31, np.uint8), lambda: cv2.resize(np.zeros((2, 2), np.uint8), (45_000, 45_000))],
    ids=["numpy", "opencv"],
)
def test_limit_memory_fails_allocation_beyond_available_memory(allocate, monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 1 << 28)
    with memory.limit_memory(), pytest.raises((MemoryError, cv2.error)) as raised:
        allocate()
    assert memory.is_out_of_memory(raised.value)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory counters")
def test_available_memory_respects_container_limit(tmp_path, monkeypatch):
    limit_file = tmp_path / "memory.max"
    monkeypatch.setattr(memory, "_CGROUP_LIMIT_FILE", limit_file)
    limit_file.write_text("max\n")
    assert memory.get_available_memory() > 0
    limit_file.write_text("4096\n")
    assert memory.get_available_memory() < 4096


def test_is_out_of_memory_tells_allocation_from_unsupported_primitive():
    assert memory.is_out_of_memory(RuntimeError("could not create a primitive"))
    assert not memory.is_out_of_memory(RuntimeError("could not create a primitive descriptor for a convolution"))
