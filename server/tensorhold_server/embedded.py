"""The child process behind `tensorhold.embedded`.

It reads its options as a line of JSON and answers with one, then serves until its standard input closes,
which happens when the parent asks or dies.
"""

import json
import os
import sys
import threading

from tensorhold._common.errors import TensorholdError, status_of
from tensorhold_server.process import logs, stopping
from tensorhold_server.settings import parse_settings

_DEFAULTS = {"listen": "127.0.0.1:0", "log_level": "warning"}


def main() -> None:
    given = {name: value for name, value in json.loads(sys.stdin.readline()).items() if value is not None}
    started = False
    try:
        settings = parse_settings(_DEFAULTS | given, "{}=".format, saves=False)
        logs.configure(settings.log_level, settings.log_format)
        stopping.on_signals()

        from tensorhold_server.server import running

        with running(settings) as server:
            print(json.dumps({"address": server.address}), flush=True)
            started = True
            threading.Thread(target=_follow_parent, name="parent watch", daemon=True).start()
            stopping.wait()
    except TensorholdError as error:
        if started:
            sys.exit(f"tensorhold: {logs.printable(str(error))}")
        print(json.dumps({"status": status_of(error), "error": str(error)}), flush=True)


def _follow_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    stopping.ask("the parent has finished")


if __name__ == "__main__":
    main()
