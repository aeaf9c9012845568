"""Schedules written out step by step, which use what the generators do not: queues, channels, signals, accesses."""

from netdev.collectives import Action, Buffer, Operation, Program, Schedule, Slice, Step


def _part(buffer):
    return lambda offset, count=1: Slice(buffer, offset, count)


i, o, s = map(_part, Buffer)


def copy(src, dst):
    return Step(Action.COPY, src, dst)


def reduce(src, dst):
    return Step(Action.REDUCE, src, dst)


def send(src, peer, channel=0):
    return Step(Action.SEND, src, None, peer, channel)


def recv(dst, peer, channel=0):
    return Step(Action.RECV, None, dst, peer, channel)


def write(src, dst, peer):
    return Step(Action.WRITE, src, dst, peer)


def read(src, dst, peer):
    return Step(Action.READ, src, dst, peer)


def post(peer, channel=0):
    return Step(Action.POST, peer=peer, channel=channel)


def wait(peer, channel=0):
    return Step(Action.WAIT, peer=peer, channel=channel)


def schedule(kind, *ranks, scratch=0, **fields):
    programs = tuple(Program(tuple(map(tuple, queues)), scratch) for queues in ranks)
    return Schedule(Operation(kind, len(ranks), **{"data_type": "int64"} | fields), programs)


def two_queues():
    """An all-reduce in place whose sends and receives are on different queues, and cross on two channels."""

    def rank(me, peer):
        sends = [send(i(0), peer, 0), send(i(1), peer, 1), post(me)]
        receives = [recv(s(1), peer, 1), recv(s(0), peer, 0), wait(me), reduce(s(0, 2), i(0, 2))]
        return [sends, receives]

    return schedule("allreduce", rank(0, 1), rank(1, 0), count=2, in_place=True, scratch=2)


def one_sided():
    """An all-reduce in HCCL's manner: write to the owner of each block, and read the sums back."""

    def rank(me):
        others = [peer for peer in range(3) if peer != me]
        steps = [copy(i(me), o(me))] + [write(i(peer), s(me), peer) for peer in others]
        steps += [post(peer) for peer in others]
        for peer in others:
            steps += [wait(peer), reduce(s(peer), o(me))]
        steps += [post(peer, 1) for peer in others]
        return [steps] + [[wait(peer, 1), read(o(peer), o(peer), peer)] for peer in others]

    return schedule("allreduce", rank(0), rank(1), rank(2), count=3, scratch=3)


def sends_first(messages):
    """An all-to-all in place that needs every message buffered, and has a write behind the sends."""

    def rank(me, peer):
        block = [i(peer * messages + at) for at in range(messages)]
        sends = [send(part, peer, at % 3) for at, part in enumerate(block)]
        receives = [recv(block[at], peer, at % 3) for channel in (2, 1, 0) for at in range(channel, messages, 3)]
        return [[*sends, write(i(0), s(0), peer), post(peer), wait(peer), *receives]]

    return schedule("alltoall", rank(0, 1), rank(1, 0), count=messages, in_place=True, scratch=1)
