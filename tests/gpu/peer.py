"""Another process that has an shm device and a GPU, and evaluates the expressions that a test sends it."""

import ast
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import netdev
from netdev.testing.one_sided import BOTH
from netdev.testing.suite import pattern
from tests.gpu.support import TARGETS, new_gpus
from tests.support import ROOT


class Peer:
    """In its expressions, ``connection`` is the latest connection, and ``memory`` and ``region`` the latest region."""

    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, text=True, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(BrokenPipeError), self.process:
            self.process.kill()

    def __call__(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return ast.literal_eval(self.process.stdout.readline())

    def do(self, expression):
        self(f"({expression}) and None or None")

    def connect(self, dev):
        with dev.listen() as listener:
            self.do(f"connection := dev.connect({listener.address!r})")
            return listener.accept(10)

    def register(self, content, access="BOTH"):
        return self(f"(region := dev.register(memory := gpus.new({content}), {access})).descriptor")

    @contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


if __name__ == "__main__":
    dev = netdev.NetDevManager().open(TARGETS["shm"].keys[1])
    names = {"dev": dev, "gpus": new_gpus(), "pattern": pattern, "BOTH": BOTH, "Access": netdev.Access}
    for line in sys.stdin:
        print(repr(eval(line, names)), flush=True)
