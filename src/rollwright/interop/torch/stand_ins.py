"""SB3's standard extractors, by names that import no PyTorch.

As a `features_extractor_class`, each chooses our own encoder of that kind. Only a script that
makes an instance of one, or subclasses it, gets the PyTorch module.
"""

import pkgutil
from typing import Any

__all__ = ["CombinedExtractor", "FlattenExtractor", "NatureCNN"]


class _StandIn:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def _real(self) -> Any:
        return pkgutil.resolve_name(f"rollwright.interop.torch.extractors:{self.__name__}")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._real()(*arguments, **keywords)

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (self._real(),)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._real())

    def __subclasscheck__(self, subclass: Any) -> bool:
        return subclass is self or issubclass(subclass, self._real())

    def __repr__(self) -> str:
        return self.__name__


CombinedExtractor: Any = _StandIn("CombinedExtractor")
FlattenExtractor: Any = _StandIn("FlattenExtractor")
NatureCNN: Any = _StandIn("NatureCNN")
