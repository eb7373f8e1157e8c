"""Turns a map from outside into a typed object, by the checks in its class's annotations.

A field is declared as `name: Annotated[TYPE, CHECK]`, with a default if it may be left out. The
check is a function `(name, value) -> checked value`, such as those of `libdsec.checks`, or a
`Check` that gives such a function further arguments. A value of None goes to the check like any
other, unless the annotation also has `NIL_IS_ABSENT` or `EMPTY_IS_ABSENT`.
"""

import dataclasses
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, dataclass_transform

from libdsec import checks


class Check:
    """A checking function with its bounds. `label` is what errors call the field."""

    def __init__(
        self, function: Callable[..., object], *bounds: object, label: str | None = None
    ) -> None:
        self.function = function
        self.bounds = bounds
        self.label = label


class _Absent(NamedTuple):
    """Marks a field for which certain values mean the same as leaving it out."""

    applies_to: Callable[[object], bool]


NIL_IS_ABSENT = _Absent(lambda value: value is None)
EMPTY_IS_ABSENT = _Absent(lambda value: not value)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Request:
    """The base of the classes that hold an operation's checked arguments.

    A type checker sees each subclass as a frozen dataclass. They are not real ones, because
    generating the methods of some fifty dataclasses would slow down `import libdsec`.
    """

    def __init__(self, **fields: object) -> None:
        self.__dict__ = fields

    def check_together(self) -> None:
        """Refuse fields that are valid one by one, and not in this combination."""


R = TypeVar("R", bound=Request)


class _Field(NamedTuple):
    check: Callable[..., object]
    label: str
    bounds: tuple[object, ...]
    is_absent: Callable[[object], bool] | None


def _compile(name: str, annotation: Any) -> _Field:
    given, *marks = annotation.__metadata__
    check = given if isinstance(given, Check) else Check(given)
    is_absent = marks[-1].applies_to if marks else None
    return _Field(check.function, check.label or name, check.bounds, is_absent)


def _has_default(kind: type, name: str) -> bool:
    if hasattr(kind, name):
        return True
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return any(x.name == name and x.default_factory is not dataclasses.MISSING for x in fields)


class Decoder:
    """The checks of one class, which is a `Request` or a dataclass. `decoder_of` makes it."""

    def __init__(self, kind: type) -> None:
        annotations = typing.get_type_hints(kind, include_extras=True)
        self._fields = {name: _compile(name, each) for name, each in annotations.items()}
        self._required = [name for name in annotations if not _has_default(kind, name)]
        self.names = tuple(annotations)
        """The names of the fields, in the order of their declaration."""
        self.known = frozenset(annotations)

    def check(self, given: Mapping[str, object]) -> dict[str, Any]:
        """Return the checked values of the fields that are given, and refuse unknown fields."""
        checks.only(given, self.known)
        values = {}
        for name, value in given.items():
            check, label, bounds, is_absent = self._fields[name]
            if is_absent is None or not is_absent(value):
                values[name] = check(label, value, *bounds)
        for name in self._required:
            if name not in values:  # The check's own error says what is wanted.
                check, label, bounds, _ = self._fields[name]
                values[name] = check(label, None, *bounds)
        return values


_decoders: dict[type, Decoder] = {}


def decoder_of(kind: type) -> Decoder:
    """Return a class's decoder. Its annotations are read only the first time."""
    if kind not in _decoders:
        _decoders[kind] = Decoder(kind)
    return _decoders[kind]


def decode(kind: type[R], given: Mapping[str, object]) -> R:
    """Return the request that a map stands for, or raise InvalidArgument or Unsupported."""
    request = kind.__new__(kind)
    request.__dict__ = decoder_of(kind).check(given)
    request.check_together()
    return request
