"""A batch of one-sided accesses, for backends that can post only one at a time."""

import threading
from collections.abc import Callable, Sequence

from netdev.backend.work import NO_BUFFER, Work
from netdev.model.errors import NetDevError

Block = tuple[int, int, int]  # offset in the local buffer, offset in the peer's region, size


class _Countdown:
    """Ends the batch when its last part has ended, since until then the buffer is in use."""

    def __init__(self, whole: Work, size: int) -> None:
        self._whole = whole
        self._size = size
        self._lock = threading.Lock()
        self._left = 1  # the poster's own share
        self._error: NetDevError | None = None

    def add(self) -> None:
        with self._lock:
            self._left += 1

    def end(self, error: NetDevError | None) -> None:
        with self._lock:
            self._error = self._error or error
            self._left -= 1
            if self._left:
                return
        if self._error:
            self._whole.fail(self._error)
        else:
            self._whole.finish(self._size)


class _Part(Work):
    __slots__ = ("_countdown",)

    def __init__(self, whole: Work, start: int, size: int, countdown: _Countdown) -> None:
        super().__init__(whole._flow, whole.buffer[start : start + size], size)
        self.registration, self.region_offset = whole.registration, whole.region_offset + start
        self._countdown = countdown

    def finish(self, size: int) -> None:
        if not self.ended:
            self.buffer, self.registration, self.ended = NO_BUFFER, None, True
            self._countdown.end(self._error)

    def fail(self, error: NetDevError) -> None:
        self._error = error
        self.finish(0)


def post_in_parts(
    work: Work, post: Callable[[Work, bytes, int], None], descriptor: bytes, blocks: Sequence[Block]
) -> None:
    countdown = _Countdown(work, sum(size for _, _, size in blocks))
    for number, (start, offset, size) in enumerate(blocks):
        countdown.add()
        part = _Part(work, start, size, countdown)
        try:
            post(part, descriptor, offset)
        except NetDevError as error:
            if not number:  # nothing was posted
                raise
            part.fail(error)
            break
    countdown.end(None)
