"""A model's named values, and the rule that none which could change its results goes unread."""

import contextlib
import fnmatch
import json
import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import brograph as bg
from brograph import limits
from brograph.system.mapping import refuse_lfs_pointer

_REQUIRED: Any = object()


class Settings:
    """The values whose keys start with `prefix`. One that is missing or makes no sense raises `ValueError`.

    Keys in `ignore` are as good as absent.
    """

    def __init__(self, values: Mapping[str, Any], prefix: str = "", ignore: Collection[str] = ()) -> None:
        self._values = {
            key.removeprefix(prefix): value
            for key, value in values.items()
            if key.startswith(prefix) and key not in ignore
        }
        self._prefix, self.ignore = prefix, ignore
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        """True also of a key whose value is null, which for some is not the same as to leave it out."""
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        value = self._values.get(key)
        if value is None and default is _REQUIRED:
            raise ValueError(f"lacks the setting {self._prefix}{key}")
        # JSON's integers have no limit, and one that has too many digits is not even a float.
        if value is not None and (not isinstance(value, kind) or (isinstance(value, int) and abs(value) >= 2**63)):
            raise ValueError(f"the setting {self._prefix}{key} cannot be {value!r:.60}")
        return default if value is None else value

    def count(self, key: str, default: Any = _REQUIRED, most: int = limits.MAX_ELEMENTS) -> Any:
        count = self._positive(key, self.get(key, int, default))
        if count is None:
            return None
        if count > most:
            raise ValueError(f"the setting {self._prefix}{key} is {count}, but the limit is {most:,}")
        return int(count)

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._positive(key, self.get(key, int | float, default))

    def _positive(self, key: str, value: Any) -> Any:
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"the setting {self._prefix}{key} must be positive, but is {value}")
        return value

    def number_or_off(self, key: str, most: float = math.inf) -> Any:
        """None for a setting that is absent, or switched off by 0 or -1."""
        if self.get(key, int | float, 0) in (0, -1):
            return None
        if (number := self.number(key)) > most:
            raise ValueError(f"the setting {self._prefix}{key} must be at most {most}, but is {number}")
        return number

    def token_ids(self, key: str) -> list[int]:
        """One id or several. Some writers of JSON give a whole number a decimal point."""
        value = self.get(key, int | float | list | np.ndarray, [])
        ids = value.tolist() if isinstance(value, np.ndarray) else value if isinstance(value, list) else [value]
        if not all(type(each) is int or (type(each) is float and each.is_integer()) for each in ids):
            raise ValueError(f"the setting {self._prefix}{key} must hold token ids, but is {value!r:.60}")
        return [int(each) for each in ids]

    def refuse_unread(self, harmless: str, neutral: Mapping[str, Any]) -> None:
        """Refuses every setting that nothing has asked for, unless it is empty or is known to change nothing.

        `harmless` lists patterns of keys. A key of `neutral` is harmless only with the value that it has there.
        """
        for key in sorted(self._values.keys() - self._read):
            value = self._values[key]
            value = value.tolist() if isinstance(value, np.ndarray) else value
            if key in neutral:
                is_harmless = value == neutral[key]
            else:
                is_harmless = any(fnmatch.fnmatchcase(key, pattern) for pattern in harmless.split())
            if not is_harmless and value not in (None, [], {}):
                self.refuse(key, "which is not supported")

    def refuse(self, key: str, why: str) -> None:
        name = self._prefix + key
        raise ValueError(
            f"has the setting {name!r} = {self._values[key]!r:.60}, {why}. To run the model as if that were not there, "
            f"load it with ignore=[{name!r}], or --ignore in a command"
        )


def read_file(file: Path) -> str:
    refuse_lfs_pointer(file)
    with blamed_on(file):
        return limits.text_bytes(file).decode("utf-8-sig")


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(read_file(file)) if file.exists() else {}
    except bg.FormatError:
        raise
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file.name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file.name} must hold a JSON object")
    return content


@contextlib.contextmanager
def blamed_on(source: object) -> Iterator[None]:
    """What reads a model says only what is wrong with it. This names the file."""
    try:
        yield
    except bg.FormatError:
        raise
    except ValueError as error:
        raise bg.FormatError(f"{source}: {error}") from None
