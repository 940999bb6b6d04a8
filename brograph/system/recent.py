"""A bounded cache that threads may share."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """A mapping that forgets what was used longest ago. A race between two threads costs at most a miss.

    Not an `OrderedDict`: comparing keys may run Python code and so let another thread in, and CPython then goes on with
    list nodes that the other thread has freed. A plain dict starts its search again.
    """

    def __init__(self, limit: int) -> None:
        self._items: dict[object, T] = {}
        self._limit = limit

    def get(self, key: object) -> T | None:
        value = self._items.pop(key, None)
        if value is not None:
            self._items[key] = value
        return value

    def peek(self, key: object) -> T | None:
        """Does not count as a use, and so hashes the key only once."""
        return self._items.get(key)

    def put(self, key: object, value: T) -> None:
        self._items[key] = value
        if len(self._items) > self._limit:
            keys = list(self._items)
            for stale in keys[: max(len(keys) - self._limit, 0)]:
                self._items.pop(stale, None)
