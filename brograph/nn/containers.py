"""Modules that only hold others."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from brograph.nn.module import Module
from brograph.transforms.scope import unfollowed


class Sequential(Module):
    """Applies layers in turn. A layer is a module or a function such as `bg.relu`, and its key is its position.

    Given one dict, it takes the layers and their keys from that.
    """

    def __init__(self, *layers: Any) -> None:
        named = layers[0] if len(layers) == 1 and isinstance(layers[0], Mapping) else dict(enumerate(layers))
        self._names = tuple(str(name) for name in named)
        for name, layer in zip(self._names, named.values(), strict=True):
            if not callable(layer):
                raise TypeError(f"Sequential: layer {name} must be a module or a function, but got {layer!r}")
            setattr(self, name, layer)

    @unfollowed
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # As in PyTorch, a module under a new name is one more layer. A subclass may have other uses for one.
        if type(self) is Sequential and isinstance(value, Module) and name not in self._names:
            self._names = (*self._names, name)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential({name: getattr(self, name) for name in self._names[index]})
        return getattr(self, self._names[index])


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
