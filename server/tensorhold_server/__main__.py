"""The `tensorhold` command: the client's commands, and `serve`."""

from tensorhold._cli import app
from tensorhold_server.command import serve


def main() -> None:
    app.command()(serve)
    app(prog_name="tensorhold")


if __name__ == "__main__":
    main()
