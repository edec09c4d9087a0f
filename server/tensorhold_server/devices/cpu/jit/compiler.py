"""The compiler's process: kernel keys come in on stdin. Machine code, or why there is none, goes out on stdout.

numba holds the GIL while it works, which in the server would stall every client. This process ends
when its stdin closes, so with the server.
"""

import os
import pickle
import sys
from contextlib import suppress

from tensorhold_server.devices.cpu.jit.kernel_keys import KernelKey

_NICENESS = 10  # nobody waits for it


def _reply_to(key: KernelKey) -> bytes | str:
    try:
        # Imported here, so that a broken numba gives one line in the server's log and not a traceback each time.
        from tensorhold_server.devices.cpu.jit import build, stored

        code = build.build(key)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    stored.save(key, code)
    return code


def main() -> None:
    os.nice(_NICENESS)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever numba prints must not pass for a reply
    with suppress(EOFError, BrokenPipeError), replies:
        while True:
            pickle.dump(_reply_to(pickle.load(sys.stdin.buffer)), replies)
            replies.flush()


if __name__ == "__main__":
    main()
