import asyncio
import queue
import select
import sys
import threading

import pytest

from netdev import JfcMode, NetDevInfo, NetDevManager
from tests.support import connected

KEY = NetDevInfo(0, "HOST_NET", "TCP", 0, "127.0.0.1")


@pytest.fixture(params=["mock", "socket"])
def manager(request):
    with NetDevManager([request.param]) as manager:
        yield manager


@pytest.mark.parametrize(("mode", "sleeps"), [(JfcMode.NORMAL, True), (JfcMode.CCU_POLL, False)])
def test_only_a_spinning_waiter_never_sleeps(manager, mode, sleeps):
    near, _ = connected(manager.open(KEY, mode))
    request, calls = near.recv(bytearray(1)), []
    with pytest.raises(TimeoutError):  # noqa: PT012
        sys.setprofile(lambda _frame, event, _arg: event == "c_call" and calls.append(1))
        request.wait(0.3)
    sys.setprofile(None)
    assert (len(calls) < 100) == sleeps


def test_user_ctl_fits_asyncio(manager):
    dev = manager.open(KEY, JfcMode.USER_CTL)
    near, far = connected(dev)

    async def exchange():
        loop = asyncio.get_running_loop()
        loop.add_reader(dev.fileno(), dev.poll)
        future = loop.create_future()
        far.recv(bytearray(1 << 22)).add_done_callback(future.set_result)
        near.send(bytes(1 << 22))
        return (await asyncio.wait_for(future, 20)).wait()

    assert asyncio.run(exchange()) == 1 << 22


def test_the_descriptor_is_quiet_once_everything_is_consumed(manager):
    dev = manager.open(KEY, JfcMode.USER_CTL)
    near, far = connected(dev)
    for request in [far.recv(bytearray(1)), near.send(b"x")]:
        request.wait()
    for _ in range(100):  # the thread that ended the last request may ring once more
        if not select.select([dev.fileno()], [], [], 0.05)[0]:
            return
        assert dev.poll() == 0
    pytest.fail("it stayed readable")


def test_a_late_callback_still_runs_on_the_progress_thread(manager):
    near, far = connected(manager.open(KEY, JfcMode.STARS_POLL))
    far.recv(bytearray(1))
    (request := near.send(b"x")).wait()
    names = queue.Queue()
    request.add_done_callback(lambda _: names.put(threading.current_thread().name))
    assert names.get(timeout=20) == "netdev-progress"


@pytest.mark.parametrize("mode", JfcMode)
def test_a_callback_may_post_wait_and_raise(manager, mode, caplog):
    near, far = connected(manager.open(KEY, mode))
    answer, buffer = near.recv(reply := bytearray(4)), bytearray(4)
    request = far.recv(buffer)
    request.add_done_callback(lambda _: 1 / 0)
    request.add_done_callback(lambda _: far.send(buffer.upper()).wait(20))
    near.send(b"ping")
    assert request.wait(20) == answer.wait(20) == 4
    assert reply == b"PING"
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("mode", JfcMode)
def test_a_callback_may_close_its_own_lease(manager, mode):
    dev, closed = manager.open(KEY, mode), threading.Event()
    near, far = connected(dev)
    (request := far.recv(bytearray(1))).add_done_callback(lambda _: (dev.close(), closed.set()))
    near.send(b"x")
    assert request.wait(20) == 1
    assert closed.wait(20)
    assert list(manager) == []


@pytest.mark.parametrize("mode", JfcMode)
def test_a_deadline_holds_however_near_it_is(manager, mode):
    receive = connected(manager.open(KEY, mode))[0].recv(bytearray(1))
    for tenths_of_a_microsecond in range(1000):
        with pytest.raises(TimeoutError):
            receive.wait(tenths_of_a_microsecond / 1e7)
