import errno
import os
from pathlib import Path

import pytest

from flawline.utils.files import lock_directory, write_atomically


def test_write_and_lock_errors_name_the_destination_on_a_read_only_file_system(tmp_path, monkeypatch):
    def raise_read_only_error(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    for name in ("open", "unlink"):
        monkeypatch.setattr(Path, name, raise_read_only_error)
    monkeypatch.setattr(os, "open", raise_read_only_error)
    with pytest.raises(OSError) as write_error:
        write_atomically(tmp_path / "report.html", "text")
    with pytest.raises(OSError) as lock_error:
        lock_directory(tmp_path)
    assert (write_error.value.filename, lock_error.value.filename) == (str(tmp_path / "report.html"), str(tmp_path))


def test_write_atomically_escapes_undecodable_file_name_bytes(tmp_path):
    write_atomically(tmp_path / "report.html", "划痕 \udcb8.png")
    assert (tmp_path / "report.html").read_text("utf-8") == "划痕 \\udcb8.png"
