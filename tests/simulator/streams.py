"""Streams, and the rules of graph capture. Work runs as late as it may, so that a missing wait shows."""

import threading
from collections import deque
from dataclasses import dataclass, field

from tests.simulator.errors import DriverError, require

GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # CUstreamCaptureMode


@dataclass
class Capture:
    mode: int
    thread: int = field(default_factory=threading.get_ident)
    work: list = field(default_factory=list)
    invalidated: bool = False

    def refuse(self, action):
        self.invalidated = True
        raise DriverError("STREAM_CAPTURE_UNSUPPORTED", f"{action} is not allowed during capture.")

    def forbids_unsafe_calls(self, thread_mode):
        """Whether the calling thread, in its own capture mode, may not allocate or free while this capture lasts."""
        if RELAXED in (self.mode, thread_mode):
            return False
        return self.thread == threading.get_ident() or self.mode == thread_mode == GLOBAL


class Stream:
    def __init__(self):
        self.capture, self.queued, self._pending = None, 0, deque()

    def add(self, work):
        if self.capture:
            require(not self.capture.invalidated, "STREAM_CAPTURE_INVALIDATED", "The capture has already failed.")
            self.capture.work.append(work)
        else:
            self._pending.append(work)
            self.queued += 1

    def run(self, until=None):
        """Do the pending work, or only up to the point at which `queued` was `until`. A fault drops the rest."""
        while self._pending and (until is None or self.queued - len(self._pending) < until):
            try:
                self._pending.popleft()()
            except DriverError:
                self._pending.clear()
                raise

    def wait(self):
        if self.capture:
            self.capture.refuse("Waiting for the stream")
        self.run()

    def begin_capture(self, mode):
        require(not self.capture, "ILLEGAL_STATE", "The stream is already capturing.")
        self.capture = Capture(mode)

    def end_capture(self):
        capture, self.capture = self.capture, None
        require(capture, "ILLEGAL_STATE", "The stream is not capturing.")
        same_thread = capture.mode == RELAXED or capture.thread == threading.get_ident()
        require(same_thread, "STREAM_CAPTURE_WRONG_THREAD", "Another thread began this capture.")
        require(not capture.invalidated, "STREAM_CAPTURE_INVALIDATED", "A call during the capture was not allowed.")
        return capture.work
