"""Writes to standard error from a background thread, through a bounded queue."""

import os
import select
import stat
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_MAX_QUEUED_WRITES = 1000
_ORDERING_TIMEOUT_SECONDS = 0.2
_CLOSE_TIMEOUT_SECONDS = 1.0
_RELAY_CHUNK_BYTES = 4096


class StderrWriter:
    """Queues text for `descriptor`. When the queue is full the oldest text is dropped, and the count is reported."""

    def __init__(self, descriptor: int, encoding: str) -> None:
        self._original_descriptor = descriptor
        self._descriptor = os.dup(descriptor)
        self._encoding = encoding
        self._process_id = os.getpid()
        self._queue: deque[bytes] = deque()
        self._condition = threading.Condition()
        self._dropped_count = 0
        self._is_writing = False
        self._is_closed = False
        self._waits_for_order = True
        threading.Thread(target=self._write_queued, name="stderr", daemon=True).start()

    def write(self, text: str) -> None:
        """Queue `text`, and wait briefly for it so that it keeps its order relative to standard output."""
        content = text.encode(self._encoding, "backslashreplace")
        if os.getpid() != self._process_id:  # a forked worker has no writer thread
            self._write_fully(content)
            return
        with self._condition:
            is_stalled = not self._is_idle()
            self._enqueue(content)
            if self._waits_for_order and not is_stalled:
                self._condition.wait_for(self._is_idle, _ORDERING_TIMEOUT_SECONDS)

    @contextmanager
    def disable_waiting(self) -> Iterator[None]:
        """Make `write` return at once, and protect code that writes to the descriptor directly, such as FFmpeg."""
        mode = os.fstat(self._descriptor).st_mode
        self._waits_for_order = False
        with ExitStack() as stack:
            stack.callback(setattr, self, "_waits_for_order", True)
            if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
                stack.enter_context(self._relay_direct_writes())
            yield

    def close(self) -> None:
        """Wait a bounded time for the queued text, and stop the thread."""
        with self._condition:
            self._condition.wait_for(self._is_idle, _CLOSE_TIMEOUT_SECONDS)
            self._is_closed = True
            self._condition.notify_all()

    @contextmanager
    def _relay_direct_writes(self) -> Iterator[None]:
        """Point the original descriptor at a non-blocking pipe whose content goes to the queue."""
        # A private pipe, because O_NONBLOCK on the inherited one would also apply to the processes that share it.
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        relay = threading.Thread(target=self._relay, args=(read_end,), name="stderr relay", daemon=True)
        relay.start()
        os.dup2(write_end, self._original_descriptor)
        os.close(write_end)
        try:
            yield
        finally:
            os.dup2(self._descriptor, self._original_descriptor)
            relay.join(_ORDERING_TIMEOUT_SECONDS)  # a child process can keep the pipe open

    def _relay(self, read_end: int) -> None:
        """Queue what arrives at the pipe's `read_end`, until all its writers have closed it."""
        while content := os.read(read_end, _RELAY_CHUNK_BYTES):
            self._enqueue(content)
        os.close(read_end)

    def _is_idle(self) -> bool:
        """Return whether everything queued has been written."""
        return not self._queue and not self._is_writing

    def _enqueue(self, content: bytes) -> None:
        """Append `content` to the queue, and drop the oldest entry if it is full."""
        with self._condition:
            if len(self._queue) >= _MAX_QUEUED_WRITES:
                self._queue.popleft()
                self._dropped_count += 1
            self._queue.append(content)
            self._condition.notify_all()

    def _write_queued(self) -> None:
        """Write the queue's content until the writer is closed. This is the background thread's loop."""
        while True:
            with self._condition:
                self._is_writing = False
                self._condition.notify_all()
                self._condition.wait_for(lambda: self._queue or self._is_closed)
                if not self._queue:
                    break
                content = b"".join(self._queue)
                self._queue.clear()
                if self._dropped_count:
                    notice = f"Warning: standard error was blocked, and {self._dropped_count} messages were dropped.\n"
                    content = notice.encode() + content
                    self._dropped_count = 0
                self._is_writing = True
            self._write_fully(content)
        os.close(self._descriptor)

    def _write_fully(self, content: bytes) -> None:
        """Write all of `content` to the descriptor, blocking as long as that takes."""
        # Not through `sys.stderr`: a thread that blocks while it holds that lock aborts the interpreter's exit.
        while content:
            try:
                content = content[os.write(self._descriptor, content) :]
            except BlockingIOError:  # the parent process made the descriptor non-blocking
                select.select([], [self._descriptor], [])
            except OSError:  # a closed pipe or a full disk must not stop the work
                return
