from flawline.station.plugins import load_plugin
from flawline.station.sources.base import Source

PLUGIN = """
from flawline.station.sources.base import Source

class Camera(Source):
    device = object()

    def read(self, stop):
        yield from ()
"""


def test_load_plugin_runs_each_file_once(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.py").write_text(PLUGIN)
    first, same, other = (load_plugin(f"{name}/mine.py:Camera", Source, {}, tmp_path) for name in ("a", "b/../a", "b"))
    assert first.device is same.device
    assert first.device is not other.device
