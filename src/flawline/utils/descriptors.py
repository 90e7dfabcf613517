"""Redirects what native libraries write to the standard file descriptors, which `sys.stdout` does not see."""

import os
import sys
import tempfile
from collections.abc import Callable

_STDOUT = 1
_STDERR = 2


def redirect_native_stdout() -> None:
    """Send descriptor 1 to standard error for the rest of the process, while `sys.stdout` keeps its destination.

    Argus and TensorRT print to descriptor 1, where they would corrupt JSON. The redirection is never undone, because C
    flushes its buffers only at exit. Nothing happens if the caller has replaced `sys.stdout`.
    """
    original = sys.__stdout__
    if original is None or original is not sys.stdout:
        return
    original.flush()
    # Opened first, so that a closed descriptor 2 is taken by the null device and not by the duplicate.
    target = _STDERR if sys.__stderr__ else os.open(os.devnull, os.O_WRONLY)
    sys.stdout = os.fdopen(os.dup(_STDOUT), "w", buffering=1, encoding=original.encoding, errors=original.errors)
    os.dup2(target, _STDOUT)


def capture_native_stderr(function: Callable[[], object]) -> str:
    """Call `function`, and return what was written to descriptor 2 meanwhile."""
    with tempfile.TemporaryFile() as log:
        saved_descriptor = os.dup(_STDERR)
        os.dup2(log.fileno(), _STDERR)
        try:
            function()
        finally:
            os.dup2(saved_descriptor, _STDERR)
            os.close(saved_descriptor)
        log.seek(0)
        return log.read().decode(errors="replace")
