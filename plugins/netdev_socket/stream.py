"""The two directions of a non-blocking socket, moving payloads to and from their own memory."""

import os
import socket
from collections import deque
from itertools import islice
from struct import Struct
from typing import Any

Views = deque[memoryview]
NO_SIGNAL = int(socket.MSG_NOSIGNAL)
_READ_AHEAD = 4096  # small messages come in one call; of a large one, this much at most is copied
_GATHER = 64  # buffers in one call: more cost more to set up than a call moves
_CALLS_PER_TURN = 32  # then other connections get the thread


def _drop(views: "deque[Any]", count: int) -> int:
    """Take ``count`` bytes off the front, and return how many were left over."""
    while views:
        size = len(views[0])
        if count < size:
            if count:
                views[0] = views[0][count:]
            return 0
        count -= size
        views.popleft()
    return count


class Reader:
    """Returns None or False where the socket has no more for now, and raises EOFError at its end."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._ahead = memoryview(bytearray(_READ_AHEAD))
        self._start = self._end = 0
        self._calls = 0

    def header(self, layout: Struct) -> tuple[Any, ...] | None:
        start = self._start
        while (held := self._end - start) < layout.size:
            ahead = self._ahead
            if held:
                ahead[:held] = ahead[start : self._end]
                ahead = ahead[held:]
            self._start, self._end, start = 0, held, 0
            if self._turn_is_over():
                return None
            try:
                count = self._socket.recv_into(ahead)
            except BlockingIOError:
                self._calls = 0
                return None
            if not count:
                raise EOFError
            self._end += count
        self._start = start + layout.size
        return layout.unpack_from(self._ahead, start)

    def take(self, view: memoryview, size: int) -> bool:
        """Copy a payload that was read ahead whole. If it was not, do nothing."""
        start = self._start
        if (stop := start + size) > self._end:
            return False
        view[:size] = self._ahead[start:stop]
        self._start = stop
        return True

    def fill(self, views: Views) -> bool:
        """Fill the views, none of them empty, dropping what is full."""
        while views and (held := self._end - self._start):
            count = min(held, len(views[0]))
            self.take(views[0], count)
            _drop(views, count)
        while views:
            if self._turn_is_over():
                return False
            # What follows the payload comes in the same call.
            buffers = [*views, self._ahead] if len(views) < _GATHER else list(islice(views, _GATHER))
            try:
                count = os.readv(self._socket.fileno(), buffers)
            except BlockingIOError:
                self._calls = 0
                return False
            if not count:
                raise EOFError
            self._start, self._end = 0, _drop(views, count)
        return True

    def _turn_is_over(self) -> bool:
        self._calls = (self._calls + 1) % _CALLS_PER_TURN
        return not self._calls


class Writer:
    """Gathers queued headers and payloads into as few calls as it can."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self.views: deque[memoryview | bytes] = deque()
        self.written = 0

    def flush(self) -> bool:
        """Write what the socket takes; True if that was all."""
        views = self.views
        for _ in range(_CALLS_PER_TURN):
            if not views:
                break
            many = len(views) > _GATHER
            try:
                count = self._socket.sendmsg(islice(views, _GATHER) if many else views, (), NO_SIGNAL)
            except BlockingIOError:
                break
            self.written += count
            _drop(views, count)
            if not many:  # done, or the socket is full
                break
        return not views
