"""Jobs whose ranks are threads."""

import socket
from concurrent.futures import ThreadPoolExecutor

import netdev


def together(*bodies):
    """Run each function in a thread, and return what each returned or the netdev error that it raised."""

    def outcome(body):
        try:
            return body()
        except netdev.NetDevError as error:
            return error

    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(outcome, bodies))


def member(body, rank, world_size, timeout=60, **arguments):
    def run():
        with netdev.join(rank, world_size, timeout=timeout, **arguments) as job:
            return body(job)

    return run


def run_job(world_size, body, configs=None):
    with netdev.Rendezvous() as root:
        configs = configs or [None] * world_size
        return together(
            *(member(body, rank, world_size, root=root.handle, config=configs[rank]) for rank in range(world_size))
        )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]
