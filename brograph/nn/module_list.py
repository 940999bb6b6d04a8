"""A module that is a list of others."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from brograph.nn.module import Module


class ModuleList(Module):
    """A list of modules whose keys are their positions. A plain list in an attribute has the same keys."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self._length = 0
        self.extend(modules or ())

    def append(self, module: Module) -> Self:
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        return self._replace([*self, *modules])

    def insert(self, index: int, module: Module) -> None:
        modules = list(self)
        modules.insert(index, module)
        self._replace(modules)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, str(position)) for position in range(self._length))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(list(self)[index]) if isinstance(index, slice) else list(self)[index]

    def __setitem__(self, index: int, module: Module) -> None:
        modules = list(self)
        modules[index] = module
        self._replace(modules)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._replace(modules)

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def _replace(self, modules: list[Module]) -> Self:
        for module in modules:
            if not isinstance(module, Module):
                raise TypeError(f"ModuleList: holds modules, but got {type(module).__name__}")
        for position, module in enumerate(modules):
            if vars(self).get(str(position)) is not module:
                setattr(self, str(position), module)
        for position in range(len(modules), self._length):
            delattr(self, str(position))
        self._length = len(modules)
        return self
