"""A base class for immutable objects."""

from typing import Any, Self


class Immutable:
    """A mixin that makes `copy` bypass the pickle protocol, which would rebuild the object."""

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
