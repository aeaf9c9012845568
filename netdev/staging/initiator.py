"""Carries out one-sided accesses that have GPU memory at either end, piece by piece, on a staging thread."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from netdev._util.blocks import LOCAL, REMOTE, Table
from netdev._util.signals import checking
from netdev.backend import Blocks, Channel, Refusal, Work
from netdev.backend.guard import release_all, without_traceback
from netdev.gpu.order import pauses
from netdev.model.errors import AccessDenied, Closed, ConnectionBroken, NetDevError, ProtocolError, QueueFull
from netdev.staging import wire
from netdev.staging.crew import Crew
from netdev.staging.device import DeviceStaging
from netdev.staging.lane import Lane
from netdev.staging.pieces import cut, end_of, packed
from netdev.staging.pool import CHUNK_BYTES, pageable
from netdev.staging.ranges import GpuRange, HostRange, Range
from netdev.staging.work import GpuWork, Step, await_end

MAX_LANES = 8
_MIN_PIECE_BYTES = 1 << 20
_PIECES_IN_FLIGHT = 4  # to a region that the backend serves


def post_access(channel: Channel, writes: bool, descriptor: bytes, where: int | Blocks, work: Work) -> None:
    if isinstance(where, Blocks):
        channel.post_batch(work, writes, descriptor, where)
    else:
        (channel.post_write if writes else channel.post_read)(work, descriptor, where)


def post_when_room(post: Callable[[Work], None], work: Work) -> None:
    """Post from a staging thread, which cannot hand QueueFull to the program. A closed channel always has room."""
    for pause_s in pauses():
        with suppress(QueueFull):
            return post(work)
        if source := work.flow.queue.source:
            source.poll()
        time.sleep(pause_s)
    return None


class Initiator:
    """Runs one access of a connection at a time. When a call returns or raises, nothing uses the request's buffer."""

    def __init__(self, channel: Channel, staging: DeviceStaging, break_connection: Callable[[str], None]) -> None:
        self._channel = channel
        self._staging = staging
        self._break = break_connection
        self._lock = threading.Lock()  # guards _lanes and _closed
        self._lanes: dict[tuple[bytes, int], Lane] = {}
        self._closed: Closed | None = None
        self._crew = Crew()

    def through_backend(self, writes: bool, descriptor: bytes, where: int | Blocks, work: GpuWork) -> int:
        """Access a region that the backend serves. The GPU copies one piece while the network moves others."""
        blocks = _as_blocks(where, work)
        local, table = GpuRange(work.gpu, work.address), blocks.array
        posted: deque[tuple[Step, memoryview, Table]] = deque()

        def retire() -> None:
            step, buffer, piece = posted.popleft()
            self._await(step)
            if not writes:
                local.scatter(buffer, piece[:, LOCAL])

        if len(blocks) != 1 or not 0 < blocks.total <= _MIN_PIECE_BYTES:  # no piece may land if a later one is refused
            self._await(self._post(work, pageable(0), writes, descriptor, end_of(table[:, REMOTE])))
        for piece in cut(table, _piece_bytes(blocks.total, _PIECES_IN_FLIGHT)) if blocks.total else ():
            if len(posted) == _PIECES_IN_FLIGHT:
                retire()
            buffer = (local.gather if writes else local.buffer_for)(piece[:, LOCAL])
            remote = Blocks(packed(piece[:, REMOTE]))
            step = self._post(work, buffer, writes, descriptor, remote if len(remote) > 1 else remote[0][1])
            posted.append((step, buffer, piece))
            if step.driver and blocks.total > len(buffer):
                step.driver.drive_in_background()
        while posted:
            retire()
        return blocks.total

    def through_lanes(self, writes: bool, region: wire.Descriptor, where: int | Blocks, work: Work) -> int:
        """Access a staged region, with a thread for each lane."""
        blocks = _as_blocks(where, work)
        table, cores = blocks.array, len(os.sched_getaffinity(0))
        count = min(MAX_LANES, max(cores, 2), blocks.total // _MIN_PIECE_BYTES)
        if count < 2 or blocks.overlap(remote=writes):
            count = 1
        read_ticket = partial(self._read_ticket, work, region)
        pieces = cut(table, _piece_bytes(blocks.total, count))
        access = _LaneAccess(work, writes, region, table, pieces, read_ticket)
        self._crew.run(partial(self._run_lane, access), count)
        if not access.errors:
            return blocks.total
        self._check_open()
        error = access.errors[0]
        if isinstance(error, ConnectionBroken) and not isinstance(error, AccessDenied):
            read_ticket()  # if the peer has gone, the backend says so, and still delivers its last messages
        self._break(f"a {work.label} failed: {error}")
        raise without_traceback(error)

    def rest(self) -> None:
        """Give back the lanes and their threads, until the next access."""
        self._crew.dismiss()
        with suppress(NetDevError):  # no call of the program could raise it
            self.close_lanes()

    def close_lanes(self, closed: Closed | None = None) -> None:
        with self._lock:
            self._closed = self._closed or closed
            lanes = self._lanes.copy()
        try:
            release_all(f"the lanes to {self._channel.peer}", [lane.close for lane in lanes.values()])
        finally:
            with self._lock:
                self._lanes = {key: lane for key, lane in self._lanes.items() if key not in lanes}

    def _run_lane(self, access: "_LaneAccess", number: int) -> None:
        try:
            access.run(self._lane(access.region.listener, number))
        except Exception as error:
            access.errors.append(without_traceback(error))
            with suppress(NetDevError):
                self.close_lanes()

    def _lane(self, address: bytes, number: int) -> Lane:
        if lane := self._lanes.get((address, number)):
            return lane
        state, queue = self._staging.state, self._staging.queue
        try:
            with checking(self._check_open):
                lane = Lane(state.device.connect(address, queue, state.timeouts.connect), queue)
        except NetDevError as error:
            raise ConnectionBroken(f"cannot reach the listener of the peer's GPU regions: {error}") from error
        with self._lock:
            self._lanes[address, number] = lane
        self._check_open()
        return lane

    def _check_open(self) -> None:
        if self._closed:
            raise without_traceback(self._closed)

    def _read_ticket(self, work: Work, region: wire.Descriptor) -> bytes:
        ticket = pageable(wire.SECRET_BYTES)
        self._await(self._post(work, ticket, False, region.ticket, 0))
        return bytes(ticket)

    def _post(self, work: Work, buffer: memoryview, writes: bool, descriptor: bytes, where: int | Blocks) -> Step:
        post_when_room(partial(post_access, self._channel, writes, descriptor, where), step := Step(work, buffer))
        return step

    def _await(self, step: Step) -> None:
        await_end(step)
        if step.error:
            raise without_traceback(step.error)


class _LaneAccess:
    """What the lanes of one access share."""

    def __init__(
        self,
        work: Work,
        writes: bool,
        region: wire.Descriptor,
        table: Table,
        pieces: Iterator[Table],
        read_ticket: Callable[[], bytes],
    ) -> None:
        self.region = region
        self.errors: list[NetDevError] = []
        self._local: Range = GpuRange(work.gpu, work.address) if isinstance(work, GpuWork) else HostRange(work.buffer)
        self._writes, self._end, self._label = writes, end_of(table[:, REMOTE]), work.label
        self._lock = threading.Lock()  # guards _pieces
        self._pieces = pieces
        self._read_ticket = read_ticket
        self._ticket = read_ticket()

    def run(self, lane: Lane) -> None:
        """Move pieces until none is left. Each copy at this end overlaps with the target's, and with the network."""
        (self._write if self._writes else self._read)(lane)

    def _write(self, lane: Lane) -> None:
        unanswered = False
        while (piece := self._next_piece()) is not None:
            buffer = self._local.gather(piece[:, LOCAL])
            if unanswered:
                self._await_done(lane)
            self._request(lane, piece)
            lane.send(buffer)
            unanswered = True
            del buffer  # so that the next piece can have its chunk
        if unanswered:
            self._await_done(lane)

    def _read(self, lane: Lane) -> None:
        if (piece := self._next_piece()) is not None:
            self._request(lane, piece)
        while piece is not None:
            self._await_done(lane)
            buffer = lane.fill(self._local.buffer_for(spans := piece[:, LOCAL]))
            if (piece := self._next_piece()) is not None:
                self._request(lane, piece)
            self._local.scatter(buffer, spans)
            del buffer

    def _next_piece(self) -> Table | None:
        with self._lock:
            return None if self.errors else next(self._pieces, None)

    def _request(self, lane: Lane, piece: Table) -> None:
        request = wire.REQUEST.pack(self._writes, self.region.key, self._ticket, self._end)
        lane.send(request + piece[:, REMOTE].astype("<i8", copy=False).tobytes())

    def _await_done(self, lane: Lane) -> None:
        status = pageable(1)
        while lane.fill(status)[0] == wire.STALE:
            self._ticket = self._read_ticket()
            lane.send(self._ticket)
        if status[0] == wire.DONE:
            return
        if status[0] in tuple(Refusal):
            raise AccessDenied(f"{self._label}: the peer refused it because {Refusal(status[0])!s}")
        raise ProtocolError(f"{lane.peer} sent an invalid reply to an access")


def _as_blocks(where: int | Blocks, work: Work) -> Blocks:
    return where if isinstance(where, Blocks) else Blocks.of([(0, where, work.size)])


def _piece_bytes(total: int, parts: int) -> int:
    return min(CHUNK_BYTES, -(-max(total, 1) // (parts * _MIN_PIECE_BYTES)) * _MIN_PIECE_BYTES)
