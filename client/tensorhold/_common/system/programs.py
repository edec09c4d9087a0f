"""What a process is running, as an operator would look for it."""

from pathlib import Path

_COMMAND_BYTES = 4096
_MOST_CHARACTERS = 60


def program_of(pid: int | str) -> str:
    """Its command and, for Python, its script or module. Other arguments are left out, as they may be secrets.

    It is empty if the process has ended.
    """
    try:
        with Path(f"/proc/{pid}/cmdline").open("rb") as file:
            words = file.read(_COMMAND_BYTES).decode(errors="replace").split("\0")
    except OSError:
        return ""
    # A program that sets its own title puts all of its arguments in the first word.
    command = words[0].partition(" ")[0].rpartition("/")[2]
    return " ".join([command, *_script(words[1:])] if command.startswith("python") else [command])[:_MOST_CHARACTERS]


def _script(arguments: list[str]) -> list[str]:
    """The part of Python's arguments that says what it runs."""
    words = iter(arguments)
    for word in words:
        if word.startswith("-c"):
            return ["-c"]
        if word == "-m":
            return [word, next(words, "")]
        if word in ("-X", "-W"):
            next(words, "")
        elif word and not word.startswith("-"):
            return [word.rpartition("/")[2]]
    return []
