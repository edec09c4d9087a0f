"""The saved names that hold each buffer. A restart has a buffer for exactly as long as one of them does."""

from tensorhold_server.memory import Buffer


class SavedNames:
    """It changes only under the registry's lock. Most buffers have one name, which takes no set."""

    def __init__(self) -> None:
        self.first: dict[Buffer, str] = {}  # one name for each buffer, which stays the same while it holds the buffer
        self._others: dict[Buffer, set[str]] = {}

    def replace(self, name: str, old: tuple[Buffer, ...], new: tuple[Buffer, ...]) -> None:
        """Note that the name, which held the `old` buffers, now holds the `new` ones."""
        for buffer in new:
            if self.first.setdefault(buffer, name) != name:
                self._others.setdefault(buffer, set()).add(name)
        for buffer in {*old} - {*new}:
            if buffer not in self._others:
                del self.first[buffer]
                continue
            others = self._others[buffer]
            if name in others:
                others.remove(name)
            else:
                self.first[buffer] = others.pop()
            if not others:
                del self._others[buffer]
