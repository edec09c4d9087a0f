"""Best-fit allocation of integer ranges."""

from bisect import bisect_left, insort


class FreeRanges:
    """Ranges that touch are joined, so leave a gap between those that must stay apart."""

    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int, alignment: int = 1) -> int | None:
        """The start of a range of that size, if any is free. It is a multiple of `alignment`."""
        by_size = self._by_size
        place, count = bisect_left(by_size, (size, 0)), len(by_size)
        if place < count and -by_size[place][1] % alignment > by_size[place][0] - size:
            place = bisect_left(by_size, (size + alignment - 1, 0))
        if place == count:
            return None
        start = by_size.pop(place)[1]
        end = self._end_of.pop(start)
        if skipped := -start % alignment:
            self._insert(start, start + skipped)
            start += skipped
        if end > start + size:
            self._insert(start + size, end)
        else:
            del self._start_of[end]
        return start

    def give(self, start: int, size: int) -> int:
        """Free a range. Returns the size of the free range that it is now part of."""
        end = start + size
        if start in self._start_of:
            start = self._start_of[start]
            self.remove(start)
        if end in self._end_of:
            end = self.remove(end)
        self._insert(start, end)
        return end - start

    def remove(self, start: int) -> int:
        """Withdraw the whole free range that begins at `start`, and return its end."""
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_size[bisect_left(self._by_size, (end - start, start))]
        return end

    def _insert(self, start: int, end: int) -> None:
        self._end_of[start], self._start_of[end] = end, start
        insort(self._by_size, (end - start, start))
