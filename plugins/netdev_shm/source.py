"""The end that a queue's payloads leave. It cuts them into chunks, and announces each. See wire.py."""

import heapq
from collections import deque
from functools import partial

from netdev_shm.chunks import Chunk, LargePayload, ParentCopier
from netdev_shm.wire import SLOT_BYTES, WINDOW, Step


class Source:
    """Its methods are called with the copier's lock held."""

    def __init__(self, copier: ParentCopier, queue: int, first_slot: int) -> None:
        self.payloads: deque[LargePayload] = deque()
        self.unsent: deque[Chunk] = deque()
        self.unacknowledged: deque[Chunk] = deque()
        self._copier, self._queue = copier, queue
        self._declined: list[LargePayload] = []
        self._free_slots = list(range(first_slot, first_slot + WINDOW))  # a heap, so that few pages are touched

    @property
    def awaits_answers(self) -> bool:
        """Whether the peer may still read the program's memory, or must make room for more chunks."""
        return bool(self.payloads) or any(chunk.memory or chunk.mapped for chunk in self.unacknowledged)

    def advance(self) -> None:
        while not self._copier.error:
            if self.unsent and not self.unsent[0].copy:
                self._announce()
            elif not self.payloads or len(self.unsent) + len(self.unacknowledged) >= WINDOW:
                return
            elif self.payloads[0].both_on_gpus and self._copier.peer_maps:
                self._offer_mapping()
            elif (latest := self.unsent or self.unacknowledged) and latest[-1].mapped:
                return  # it may be declined, and nothing may overtake it
            else:
                self._cut_chunk()
        self.fail(self._copier.error)

    def on_answer(self, *, declined: bool) -> None:
        chunk = self.unacknowledged.popleft()
        if chunk.slot is not None:
            heapq.heappush(self._free_slots, chunk.slot)
        if chunk.mapped and declined:
            self._copier.peer_maps = False
            self._declined.append(chunk.mapped)
            if not (self.unacknowledged or self.unsent):
                self.payloads.extendleft(reversed(self._declined))
                self._declined.clear()
        elif chunk.mapped or chunk.slot is None:
            self._copier.count_moved(chunk)

    def fail(self, error: Exception) -> None:
        for chunk in (*self.unacknowledged, *self.unsent):
            chunk.stop()
            self._copier.fail(chunk.transfer, error)
        for payload in (*self._declined, *self.payloads):
            self._copier.fail(payload.transfer, error)
        for queue in (self.unacknowledged, self.unsent, self._declined, self.payloads):
            queue.clear()

    def _offer_mapping(self) -> None:
        payload = self.payloads.popleft()
        chunk = Chunk(payload.transfer, payload.size, None, slot := heapq.heappop(self._free_slots), mapped=payload)
        self.unsent.append(chunk)
        payload.rest.exported.add_peer(self._copier)
        try:
            payload.rest.describe(self._copier.ring, slot)
        except OSError as error:
            chunk.error = error.with_traceback(None)

    def _cut_chunk(self) -> None:
        payload = self.payloads[0]
        memory = payload.first_chunk(payload.pull_bytes or SLOT_BYTES)
        self.unsent.append(chunk := Chunk(payload.transfer, memory.size, memory))
        if not (rest := payload.rest[memory.size :]):
            self.payloads.popleft()
        payload.rest = rest
        if not payload.pull_bytes:
            chunk.slot = heapq.heappop(self._free_slots)
            chunk.copy = partial(self._copier.ring.write, chunk.slot)
            chunk.copy = payload.rest.to_host(chunk.copy) if payload.on_gpu else chunk.copy
            self._copier.copy(chunk, payload)

    def _announce(self) -> None:
        chunk, copier = self.unsent[0], self._copier
        if chunk.error:
            copier.end(chunk.error)
        elif chunk.slot is None and chunk.memory:
            if copier.send(Step.PULL, self._queue, chunk.memory.ranges, chunk.size, chunk.memory.address):
                self.unacknowledged.append(self.unsent.popleft())
        elif copier.send(Step.MAPPED if chunk.mapped else Step.RING, self._queue, 0, chunk.size, chunk.slot or 0):
            self.unacknowledged.append(self.unsent.popleft())
            if not chunk.mapped:
                copier.count_moved(chunk)
