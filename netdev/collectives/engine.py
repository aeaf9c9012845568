"""What stands between a call and the runner: plans and their cache, the caller's buffers, and failing as one job."""

import threading
from collections.abc import Callable, Hashable
from time import monotonic, sleep
from typing import NoReturn

import numpy as np

from netdev.cluster.errors import JobFailed, RanksMissing
from netdev.cluster.job import Job
from netdev.cluster.mesh import Mesh
from netdev.collectives.arrays import NO_BYTES, UFUNCS, Bytes, Workspace
from netdev.collectives.blame import trace_wait
from netdev.collectives.checker.proof import prove
from netdev.collectives.checker.verdict import Findings
from netdev.collectives.generators import generate, programs_for
from netdev.collectives.kinds import BATCHES, ONE_SIDED, POINT_TO_POINT, REDUCING, DataType, OpType
from netdev.collectives.layout import Layout
from netdev.collectives.lowering import Plan, lower
from netdev.collectives.operation import Operation
from netdev.collectives.runner import Arithmetic, CallsDiffer, Run
from netdev.collectives.schedule import Schedule
from netdev.collectives.sequence import of_one_queue, of_order
from netdev.model.errors import Closed, DeadlineExceeded, InvalidArgument, MessageTooLong, NetDevError
from netdev.registry.connection import Connection

# Their buffers may be longer than the ranges that they name.
RAGGED = BATCHES | {OpType.ALLGATHER_V, OpType.REDUCE_SCATTER_V, OpType.ALLTOALLV}
_TAG = "collectives"
_CACHED_PLANS = 256
_NEWS_S = 1.0  # for the job to say which rank failed first
# Numbers that are the same in every process, which the hashes of strings are not.
_TYPE_NUMBERS = {kind: at for at, kind in enumerate(OpType, 1) if kind not in POINT_TO_POINT}
_DATA_NUMBERS = {kind: at for at, kind in enumerate(DataType, 1)}
_UFUNC_NUMBERS: dict[np.ufunc, int] = {ufunc: at for at, ufunc in enumerate(UFUNCS.values(), 1)}
_PRIME, _MULTIPLIER = (1 << 61) - 1, 0x1F3D5B79A2C4E681


class Engine:
    def __init__(self, job: Job, mesh: Mesh, layout: Layout, timeout_s: float, proves: bool) -> None:
        self.job, self.mesh, self.layout, self.timeout_s = job, mesh, layout, timeout_s
        self._proves = proves
        self._plans: dict[Hashable, tuple[Plan, object]] = {}
        self._connections: dict[int, Connection] = {}
        self._workspace = Workspace()
        self._turn = threading.Lock()
        self._closed = False
        self._running: Run | None = None
        self.history = 0  # a digest of the calls so far that all ranks must make
        mesh._waits_for = self._waits_for

    def plan(self, what: Operation | Schedule, scale: int = 1) -> Plan:
        op, rank = what if isinstance(what, Operation) else what.operation, self.job.rank
        if op.ranks != self.job.world_size:
            raise InvalidArgument(f"ranks: the operation has {op.ranks}, and the job {self.job.world_size}")
        if isinstance(what, Operation):
            if not self._proves and op.type not in ONE_SIDED:
                return lower(op, rank, of_one_queue(programs_for(op, self.layout, [rank])[0]), scale)
            what = generate(op, self.layout)
        order = prove(what, findings := Findings())
        if faults := findings.verdict("", 0).faults:
            raise InvalidArgument(f"the schedule is refuted, and was not run. {faults[0].kind}: {faults[0].message}")
        return lower(op, rank, of_order(order, what.programs[rank], rank), scale)

    def cached(self, key: Hashable, make: Callable[[], Plan], keep: object = None) -> Plan:
        """``keep`` lives as long as the entry, for a key that holds its identity."""
        entry = self._plans.pop(key, None) or (make(), keep)
        self._plans[key] = entry
        if len(self._plans) > _CACHED_PLANS:
            self._plans.pop(next(iter(self._plans)), None)
        return entry[0]

    def run(self, plan: Plan, data: Bytes, output: Bytes, arithmetic: Arithmetic | None) -> None:
        """In place, ``data`` is the one buffer."""
        _check_buffers(plan, data, output)
        if not self._turn.acquire(False):
            raise InvalidArgument(
                "another thread is in a collective of this communicator; ranks must agree on an order"
            )
        run = None
        try:
            self.check_live()
            scratch = self._workspace.take(plan.scratch) if plan.scratch else NO_BYTES
            run = Run(plan, (data, output, scratch), arithmetic, self._connections, self._workspace, self.timeout_s)
            self._running = run
            self._note(plan.operation, arithmetic)
            for run.peer in plan.peers:
                if run.peer not in self._connections:
                    self._connections[run.peer] = self.mesh.connect(run.peer, _TAG, self.timeout_s)
            with np.errstate(all="ignore"):  # an overflow is a result like any other, and must not stop one rank
                run.execute(self.mesh.lease)
            if plan.scratch:
                self._workspace.give_back(scratch)
        except BaseException as error:
            if run is None:
                raise
            self.fail(str(plan.operation.type), run.peer, run.cause_of(error))
        finally:
            self._running = None
            self._turn.release()

    def _note(self, op: Operation, arithmetic: Arithmetic | None) -> None:
        if call := _TYPE_NUMBERS.get(op.type):
            if arithmetic and op.type in REDUCING:
                call |= _DATA_NUMBERS[op.data_type] << 8 | _UFUNC_NUMBERS.get(arithmetic[0], 0) << 16
            self.history = (self.history * _MULTIPLIER + call + ((op.root or 0) << 24)) % _PRIME

    def check_live(self) -> None:
        if self._closed:
            raise Closed("the communicator is closed")
        if failure := self.mesh.failure:
            raise type(failure)(str(failure), failure.ranks)

    def fail(self, call: str, peer: int | None, error: BaseException) -> NoReturn:
        """End the job, since this rank is out of step. That closes the connections, and so frees the buffers."""
        if not isinstance(error, NetDevError):
            self.job.abort(f"{call} was interrupted by {error!r}")
            raise error
        if self._closed:
            raise Closed(f"the communicator was closed during {call}") from error
        failure = self.mesh.failure or self._explain(call, peer, error)
        failure = self.mesh.failure or self.job._fail_as_one(failure)
        raise type(failure)(str(failure), failure.ranks) from error

    def _explain(self, call: str, peer: int | None, error: NetDevError) -> JobFailed:
        me = self.job.rank
        who, blamed = ("any rank", []) if peer is None else (f"rank {peer}", [peer])
        if isinstance(error, DeadlineExceeded):
            message = f"in {call}, rank {me} waited in vain for {who}: {error}"
            if peer is not None:
                blamed, cause = trace_wait(self.mesh, peer)
                message += f"; {cause}"
            return RanksMissing(message, blamed)
        if isinstance(error, CallsDiffer | MessageTooLong):
            return JobFailed(f"in {call}, the calls of rank {me} and {who} differ: {error}", sorted([me, *blamed]))
        # A connection also breaks when its peer gives up because of a third rank, which is the one to name.
        deadline = monotonic() + _NEWS_S
        while not self.mesh.failure and monotonic() < deadline:
            sleep(_NEWS_S / 50)
        return JobFailed(f"in {call}, rank {me} lost {who}: {error}", blamed)

    def _waits_for(self) -> int | None:
        run = self._running
        return None if run is None else run.peer

    def close(self) -> None:
        self._closed = True
        for peer in list(self._connections):
            self.mesh.disconnect(peer, _TAG)
        self._plans.clear()
        self._workspace = Workspace()


def _check_buffers(plan: Plan, data: Bytes, output: Bytes) -> None:
    sizes, op = plan.sizes, plan.operation
    if sizes.shared:
        wanted = max(sizes.input, sizes.output), 0
    else:
        wanted = sizes.input, sizes.output
        if sizes.input and sizes.output and np.may_share_memory(data, output):
            raise InvalidArgument("the input and the output overlap, and the operation is not in_place")
    for name, given, size in ("input", data, wanted[0]), ("output", output, wanted[1]):
        if len(given) != size and size and (len(given) < size or op.type not in RAGGED):
            raise InvalidArgument(f"{name}: it has {len(given)} bytes, and rank {plan.rank} of this {op} needs {size}")
    if (plan.writes_input and not data.flags.writeable) or (wanted[1] and not output.flags.writeable):
        raise InvalidArgument(f"this {op} would write to a buffer that is read-only")
