"""An object in a process of its own on one of a lab's hosts, whose methods can be called from outside."""

import socket
import sys
import traceback
from multiprocessing.connection import Connection


class RemoteError(Exception):
    pass


class Remote:
    """It holds `kind(*arguments)`, and ends with the lab. `kind` must be importable there."""

    def __init__(self, host, kind, *arguments, env=None):
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-m", __name__, theirs.fileno()]
            self.process = host.popen(command, env=env, pass_fds=[theirs.fileno()])
        self._connection = Connection(ours.detach())
        self._connection.send((kind, arguments))

    def begin(self, method, *arguments):
        """Start a call, whose result `finish` gives."""
        self._connection.send((method, arguments))

    def finish(self, seconds=120):
        if not self._connection.poll(seconds):
            raise RemoteError(f"no answer in {seconds} s")
        failure, result = self._connection.recv()
        if failure:
            raise RemoteError(failure)
        return result

    def call(self, method, *arguments):
        self.begin(method, *arguments)
        return self.finish()

    def kill(self):
        self.process.kill()
        self.process.wait()


def call_all(remotes, method, *arguments):
    """Call them all at the same time."""
    for remote in remotes:
        remote.begin(method, *arguments)
    return [remote.finish() for remote in remotes]


def _serve(connection):
    try:
        kind, arguments = connection.recv()
        held = kind(*arguments)
    except Exception:
        connection.send((traceback.format_exc(), None))  # as the answer to the first call
        return
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((None, getattr(held, method)(*arguments)))
        except Exception:
            connection.send((traceback.format_exc(), None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
