import signal
import threading
from contextlib import contextmanager


@contextmanager
def on_signal(handler):
    previous = signal.signal(signal.SIGUSR1, lambda *_: handler())
    timer = threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous)
