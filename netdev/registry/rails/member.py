"""One NIC of a multi-rail device, and the device's regions, which are registered on every NIC."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack

from netdev.backend.contract import Registration
from netdev.backend.memory import Memory
from netdev.backend.work import Flow, Work
from netdev.model.enums import Access, JfcMode
from netdev.model.errors import NetDevError
from netdev.registry.guard import release_all
from netdev.registry.lease import Lease
from netdev.registry.rails.engine import Actor, Engine
from netdev.registry.rails.wire import Descriptor


class Member:
    """The ``door`` is where all links of this rail come in. It outlives listeners, since lost links come back."""

    def __init__(self, rail: int, spare: bool, lease: Lease, resources: ExitStack) -> None:
        self.rail = rail
        self.spare = spare
        self.lease = lease
        self.name = lease.inner.name
        self.device = lease.inner.rdma_handle
        # Not the device's own USER_CTL queue: polling that would take a program's completions from it.
        self.queue = lease.inner._make_queue(JfcMode.USER_CTL)
        resources.callback(self.queue._close)
        self.flows = {
            kind: Flow(self.queue, f"{kind} on {self.name}", tally) for kind, tally in lease.inner._tallies.items()
        }
        self.door = self.device.listen(self.queue)
        self._door_open = True
        resources.callback(self.close_door)

    def close_door(self) -> None:
        if self._door_open:
            self._door_open = False
            self.door.close()


class RailsRegistration(Registration, Actor):
    """A request finds its rails late, and may change them. So host memory that has left its region is sent as plain
    memory, while GPU memory, which only a region can name, stays registered until its requests have ended.
    """

    def __init__(
        self, engine: Engine, members: Sequence[Member], memory: Memory, access: Access, token_id: int
    ) -> None:
        with ExitStack() as stack:
            self._regions = [stack.enter_context(member.lease.register(memory, access)) for member in members]
            parts = tuple(region.descriptor for region in self._regions)
            self.descriptor = Descriptor(memory.size, access.value, parts).pack()
            stack.pop_all()
        self.token_id = token_id
        self._engine = engine
        self._on_gpu = memory.view is None
        self._users: deque[Work] = deque()

    def on(self, rail: int) -> Registration | None:
        return self._regions[rail]._registration if self._regions else None

    def used_by(self, work: Work) -> None:
        if self._on_gpu:
            self._forget_ended()
            self._users.append(work)

    def close(self) -> None:
        self._engine.run(self._close)

    def tick(self) -> bool:
        self._forget_ended()
        if not self._users:
            self._release()
        return bool(self._users)

    def end(self, error: NetDevError) -> None:
        """The members' leases close what is left."""

    def _close(self) -> None:
        if self.tick():
            self._engine.ticking.add(self)

    def _forget_ended(self) -> None:
        while self._users and self._users[0].ended:
            self._users.popleft()

    def _release(self) -> None:
        regions, self._regions = self._regions, []
        release_all("a region's rails", [region.close for region in regions])
