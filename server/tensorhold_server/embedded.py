"""The child process behind `tensorhold.embedded`.

It reads its options as a line of JSON and answers with one, then serves until its standard input closes,
which happens when the parent asks or dies.
"""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tensorhold._shared.errors import STATUS_OF, InvalidArgumentError, TensorholdError
from tensorhold._shared.sizes import parse_size
from tensorhold_server.server import running
from tensorhold_server.settings import Settings


def _settings(options: dict[str, Any]) -> Settings:
    options = {name: value for name, value in options.items() if value is not None}
    devices = options.pop("device", ["auto"])
    for name, parse in (("memory", lambda size: parse_size(str(size))), ("socket", Path), ("data_dir", Path)):
        if name in options:
            options[name] = parse(options[name])
    try:
        return Settings(
            devices=[devices] if isinstance(devices, str) else devices, **{"listen": "127.0.0.1:0", **options}
        )
    except TypeError as error:
        raise InvalidArgumentError(f"embedded() takes the options of `tensorhold serve`: {error}") from None


def main() -> None:
    with ExitStack() as stack:
        try:
            server = stack.enter_context(running(_settings(json.loads(sys.stdin.readline()))))
        except TensorholdError as error:
            print(json.dumps({"status": STATUS_OF[type(error)], "error": str(error)}), flush=True)
            return
        print(json.dumps({"address": server.address}), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
