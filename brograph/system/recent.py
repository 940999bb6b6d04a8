"""The one bounded cache, for where `functools.lru_cache` does not fit. Threads may share it: a race costs a miss.

It is no `OrderedDict`, nor a library's cache that is built on one. Comparing keys may run Python code and so let
another thread in, and CPython then goes on with list nodes that the other has freed. A dict starts its search again.
"""

from typing import Any, TypeVar

T = TypeVar("T")


class Recent(dict[Any, T]):
    """Forgets what was `put` or `use`d longest ago. `get` is the dict's own, for hot paths, and counts as no use."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def use(self, key: object) -> T | None:
        value = self.pop(key, None)
        if value is not None:
            self[key] = value
        return value

    def put(self, key: object, value: T) -> T:
        self[key] = value
        keep_newest(self, self._limit)
        return value


def keep_newest(cache: dict[Any, Any], limit: int) -> None:
    if (excess := len(cache) - limit) > 0:
        for stale in list(cache)[:excess]:
            cache.pop(stale, None)
