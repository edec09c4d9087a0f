"""The `tensorhold` command: the client's commands, and those that need the server's code."""

from tensorhold._cli import app
from tensorhold._cli.options import connected
from tensorhold_server.backup_commands import backup, restore
from tensorhold_server.command import serve

app.command()(serve)
app.command(rich_help_panel="Backups")(connected(backup))
app.command(rich_help_panel="Backups")(connected(restore))


def main() -> None:
    app(prog_name="tensorhold")


if __name__ == "__main__":
    main()
