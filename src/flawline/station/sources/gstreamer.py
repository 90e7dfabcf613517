"""Asks GStreamer why a pipeline cannot be built."""

import ctypes
import os
import sys

_FATAL_ERRORS_FLAG = 1
_FATAL_ERROR_CODES = (0, 1, 3)  # syntax, no such element, link; a pipeline runs despite an unknown property


class _GError(ctypes.Structure):
    """GLib's error structure."""

    _fields_ = (("domain", ctypes.c_uint32), ("code", ctypes.c_int), ("message", ctypes.c_char_p))


def find_pipeline_error(pipeline: str) -> str | None:
    """Return GStreamer's message if `pipeline` cannot be built, such as `no element "nvarguscamerasrc"`.

    OpenCV starts whatever part of it can be built, and then waits for a frame that never comes.
    """
    if sys.platform != "linux":
        return None
    try:
        library = ctypes.CDLL("libgstreamer-1.0.so.0", mode=os.RTLD_NOLOAD)  # only the copy that OpenCV has loaded
    except OSError:
        return None
    library.gst_init_check(None, None, None)
    library.gst_parse_launch_full.restype = ctypes.c_void_p
    error = ctypes.POINTER(_GError)()
    element = library.gst_parse_launch_full(os.fsencode(pipeline), None, _FATAL_ERRORS_FLAG, ctypes.byref(error))
    if element:
        library.gst_object_unref(ctypes.c_void_p(element))
    if not error:
        return None
    message = os.fsdecode(error.contents.message) if error.contents.code in _FATAL_ERROR_CODES else None
    library.g_error_free(error)
    return message
