"""Checks that each JFC mode has its own consumer of completions."""

import queue
import select
import threading
import time

from netdev.model.enums import JfcMode
from netdev.model.errors import DeadlineExceeded
from netdev.testing.suite import End, check, raises, require


@check(JfcMode.NORMAL, JfcMode.CCU_POLL, JfcMode.USER_CTL)
def the_waiter_runs_callbacks(end: End) -> None:
    connection = end.connect()
    threads = []
    receive = connection.recv(bytearray(1))
    receive.add_done_callback(lambda request: threads.append((threading.current_thread(), request.wait())))
    end.swap()
    connection.send(b"x").wait()
    receive.wait()
    require(threads == [(threading.current_thread(), 1)], f"the callback ran as {threads}")
    end.swap()


@check(JfcMode.STARS_POLL)
def a_progress_thread_runs_callbacks(end: End) -> None:
    connection = end.connect()
    threads: queue.Queue[threading.Thread] = queue.Queue()
    receive = connection.recv(bytearray(1))
    receive.add_done_callback(lambda _: threads.put(threading.current_thread()))
    end.swap()
    connection.send(b"x").add_done_callback(lambda _: threads.put(threading.current_thread()))
    ran_on = {threads.get(timeout=end.timeout) for _ in range(2)}
    require(len(ran_on) == 1 and threading.current_thread() not in ran_on, f"the callbacks ran on {ran_on}")
    end.swap()


@check(JfcMode.USER_CTL)
def the_application_polls(end: End) -> None:
    connection = end.connect()
    events = select.poll()
    events.register(end.dev.fileno(), select.POLLIN)
    for _ in range(3):
        if not end.leads:
            end.swap()
            connection.send(b"x").wait()
            continue
        receive = connection.recv(bytearray(1))
        require(end.dev.poll() == 0, "poll found something before anything was sent")
        end.swap()
        deadline = time.monotonic() + end.timeout
        consumed = 0
        while not consumed:  # hardware may also wake the application for its own upkeep
            require(events.poll(max(deadline - time.monotonic(), 0) * 1000), "fileno never became readable")
            require(not receive.done(), "a request was done before poll")
            consumed = end.dev.poll()
        require(consumed == 1 and receive.done(), "poll did not consume the completion")
    end.swap()


@check(JfcMode.NORMAL, JfcMode.STARS_POLL, JfcMode.USER_CTL)
def an_idle_waiter_sleeps(end: End) -> None:
    connection = end.connect()
    receive = connection.recv(bytearray(1))
    started, used = time.monotonic(), time.process_time()
    with raises(DeadlineExceeded):
        receive.wait(0.3)
    require(time.process_time() - used < (time.monotonic() - started) / 2, "the process was busy while it waited")
    end.swap()
