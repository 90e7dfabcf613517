"""The disk cache of models that OpenVINO has compiled, and a prefetch that loads one while Python is still importing.

This module imports neither NumPy nor pydantic, so that a prefetch can start before them.
"""

import io
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from flawline.inference.backends.base import import_openvino
from flawline.utils.errors import FlawlineError
from flawline.utils.files import compute_hash, read_bytes, write_atomically
from flawline.utils.system_info import get_cache_directory, read_cpu_flags

_MAX_CACHE_ENTRIES = 16
_MAX_CACHED_GRAPH_BYTES = 16 << 20
# A missing or read-only home directory, or a cache entry that is deleted or unusable.
_CACHE_ERRORS = (OSError, RuntimeError, FlawlineError)


class _Prefetch:
    """Loads in a thread the cache entry that a hint file names. A wrong hint costs time, and changes no result."""

    def __init__(self, hint_name: str) -> None:
        """Start loading the entry that was last used under `hint_name` on this CPU, if there is one."""
        self._hint_file_name = f"{compute_hash(repr((hint_name, read_cpu_flags())).encode())}.hint"
        self._loaded_hint: dict[str, Any] | None = None
        self._used_hint: dict[str, Any] | None = None
        self._compiled_model: Any = None
        self._thread: threading.Thread | None = None
        with suppress(*_CACHE_ERRORS, ImportError, ValueError, KeyError, TypeError):
            hint = json.loads(read_bytes(_get_cache_path(self._hint_file_name)))
            self._loaded_hint = hint
            openvino = import_openvino()
            if hint["version"] == openvino.__version__:
                arguments = (openvino.Core(), hint["cache_key"], hint["properties"])
                self._thread = threading.Thread(target=self._load_model, args=arguments, name="OpenVINO prefetch")
                self._thread.start()

    def _load_model(self, core: Any, cache_key: str, properties: dict[str, Any]) -> None:
        """Load the entry `cache_key` with `core` and `properties`. OpenVINO releases the GIL for this."""
        self._compiled_model = _load_cache_entry(core, cache_key, properties)

    def get_model(self, cache_key: str, properties: dict[str, Any]) -> Any:
        """Return the prefetched model if it is the one for `cache_key` and `properties`, and otherwise None."""
        self._used_hint = {"version": import_openvino().__version__, "cache_key": cache_key, "properties": properties}
        if self._thread is None or self._used_hint != self._loaded_hint:
            return None
        self._thread.join()
        return self._compiled_model

    def close(self) -> None:
        """Wait for the thread, and make the hint file name the entry that was really used, if any."""
        if self._thread is not None:
            self._thread.join()
        if self._used_hint == self._loaded_hint:
            return
        with suppress(*_CACHE_ERRORS):
            hint_path = _get_cache_path(self._hint_file_name)
            if self._used_hint is None:
                hint_path.unlink()
            else:
                _write_and_evict(hint_path, json.dumps(self._used_hint).encode())


_active_prefetch: ContextVar[_Prefetch | None] = ContextVar("active_prefetch", default=None)


@contextmanager
def prefetch_compiled_model(hint_name: str) -> Iterator[None]:
    """Load in the background the model that `compile_for_cpu` returned in the last block with this `hint_name`.

    Loading an INT8 model takes about 0.1 s of CPU time, which then overlaps the imports in the block.
    """
    prefetch = _Prefetch(hint_name)
    token = _active_prefetch.set(prefetch)
    try:
        yield
    finally:
        _active_prefetch.reset(token)
        prefetch.close()


def compile_for_cpu(core: Any, graph: bytes, properties: dict[str, Any]) -> Any:
    """Return the serialised ONNX `graph` compiled by `core` with `properties`, from the disk cache if it is there."""
    key_parts = (compute_hash(graph), properties, import_openvino().__version__, read_cpu_flags())
    cache_key = compute_hash(repr(key_parts).encode())
    prefetch = _active_prefetch.get()
    compiled_model = prefetch.get_model(cache_key, properties) if prefetch else None
    if compiled_model is None:
        compiled_model = _load_cache_entry(core, cache_key, properties)
    if compiled_model is None:
        compiled_model = core.compile_model(core.read_model(graph), "CPU", properties)
        if len(graph) <= _MAX_CACHED_GRAPH_BYTES:
            with suppress(*_CACHE_ERRORS):
                blob = compiled_model.export_model().getvalue()
                _write_and_evict(_get_cache_path(f"{cache_key}.blob"), compute_hash(blob).encode() + b"\n" + blob)
    return compiled_model


def _load_cache_entry(core: Any, cache_key: str, properties: dict[str, Any]) -> Any:
    """Return the model for `cache_key`, imported by `core` with `properties`, or None if it is missing or corrupt."""
    with suppress(*_CACHE_ERRORS):
        checksum, _, blob = read_bytes(_get_cache_path(f"{cache_key}.blob")).partition(b"\n")
        if checksum == compute_hash(blob).encode():
            return core.import_model(io.BytesIO(blob), "CPU", properties)
    return None


def _get_cache_path(file_name: str) -> Path:
    """Return the path of `file_name` in the cache directory."""
    return get_cache_directory() / "openvino" / file_name


def _write_and_evict(path: Path, content: bytes) -> None:
    """Write `content` to `path`, and delete the oldest files with its suffix beyond `_MAX_CACHE_ENTRIES`."""
    write_atomically(path, content)
    entry_paths = sorted(path.parent.glob(f"*{path.suffix}"), key=lambda entry_path: entry_path.stat().st_mtime)
    for entry_path in entry_paths[:-_MAX_CACHE_ENTRIES]:
        entry_path.unlink()
