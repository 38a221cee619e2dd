"""An object in a process of its own, which works only while it is being waited for."""

import pkgutil
import subprocess
import sys
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection

SPIN_SECONDS = 0.05
"""A process's threads spin for a while after their work, and would slow the next arm."""


class Worker:
    def __init__(self, environment, class_name, *arguments):
        """`class_name` is `module:Class`, and is imported only in the new process."""
        self._name = class_name
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                env=environment,
                pass_fds=[theirs.fileno()],
            )
        self._ask(class_name, arguments)

    def call(self, method, *arguments):
        return self._ask(method, arguments)

    def close(self):
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _ask(self, name, arguments):
        self._connection.send((name, arguments))
        try:
            reply = self._connection.recv()
        except EOFError:
            raise SystemExit(f"{self._name} failed in {name}") from None
        time.sleep(SPIN_SECONDS)
        return reply


def serve(connection):
    class_name, arguments = connection.recv()
    served, reply = pkgutil.resolve_name(class_name)(*arguments), None
    while True:
        connection.send(reply)
        method, arguments = connection.recv()
        reply = getattr(served, method)(*arguments)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
