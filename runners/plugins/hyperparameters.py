"""A search space's point as the namedtuple that plug-ins get, and which of its values they read."""

import ast
import collections
import contextlib
import copy
import difflib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from timetrial.common import python_source

_AS_DICT = "_asdict"
_DROPOUT_RATES = ("dropout_rate", "aux_dropout_rate")
_USUAL_NAMES = ("hyperparameters", "hparams", "hp")
#: Names that go together although they aren't spelt alike.
_SHORT_NAMES = {"lr": "learning_rate", "wd": "weight_decay", "eps": "epsilon"}


class Point:
    def __init__(
        self, values: Mapping[str, Any], sources: Callable[[], Collection[bytes]] = tuple
    ) -> None:
        """`sources` reads the plug-in's files."""
        self._values, self._sources = values, sources
        self.read: set[str] = set()
        #: The names that the plug-in asked for in vain.
        self._missed: set[str] = set()
        self.as_namedtuple = self._watching_class()(**copy.deepcopy(dict(values)))

    def unread(self, sources: Iterable[bytes]) -> list[str]:
        """The runner reads the dropout rates itself."""
        read = {*self.read, *_DROPOUT_RATES}
        if _AS_DICT in read:  # A plain dict can't tell what is read from it, but the source can.
            strings, _, takes_all = _names_in_use(sources)
            read |= set(self._values) if takes_all else strings
            self._missed |= strings - set(self._values)
        return [name for name in self._values if name not in read]

    def never_named(self, sources: Collection[bytes]) -> list[str]:
        """The unread ones that later steps are unlikely to read either."""
        unread = self.unread(sources)
        strings, attributes, _ = _names_in_use(sources if unread else ())
        return [name for name in unread if name not in strings | attributes]

    def complaint(self, name: str) -> str:
        missed = {each.lower(): each for each in sorted(self._missed)}
        related = [b for pair in _SHORT_NAMES.items() for a, b in (pair, pair[::-1]) if a == name]
        near = [each for each in related if each in missed]
        near += difflib.get_close_matches(name.lower(), missed, n=1)
        hint = f" It looked for {missed[near[0]]!r}: did you mean that?" if near else ""
        return f"the plug-in never read the hyperparameter {name!r}.{hint}"

    def _watching_class(self) -> Any:
        fields, read, missed = tuple(self._values), self.read, self._missed
        sources = self._sources
        plain: Any = collections.namedtuple("Hyperparameters", fields)  # type: ignore[misc]

        def note(name: str) -> None:
            (read if name in fields else missed).add(name)

        def getter(name: str) -> Callable[[Any], Any]:
            def get(point: Any) -> Any:
                note(name)
                with contextlib.suppress(AttributeError):  # From now on it is a plain field.
                    delattr(Hyperparameters, name)
                return getattr(point, name)

            return get

        def is_asked_for(name: str, is_common_attribute: bool) -> bool:
            return name in _DROPOUT_RATES or _may_read(sources(), name, is_common_attribute)

        answers = functools.cache(is_asked_for)  # A step may ask, on the clock.

        class Hyperparameters(plain):
            __slots__ = ()

            def _is_asked_for(self, name: str, is_common_attribute: bool) -> bool:
                return name in read or answers(name, is_common_attribute)

            def __getattr__(self, name: str) -> Any:
                note(name)
                raise AttributeError(f"the search space has no hyperparameter {name!r}")

            def __getitem__(self, index: Any) -> Any:
                read.update(fields[index] if isinstance(index, slice) else [fields[index]])
                return tuple.__getitem__(self, index)

            def __iter__(self) -> Iterator[Any]:
                read.update(fields)
                return tuple.__iter__(self)

            def _asdict(self) -> dict[str, Any]:
                read.add(_AS_DICT)
                return dict(zip(fields, tuple.__iter__(self), strict=True))

        for name in fields:
            setattr(Hyperparameters, name, property(getter(name)))
        return Hyperparameters


def _may_read(sources: Collection[bytes], name: str, is_common_attribute: bool) -> bool:
    """Whether the source has a way to read it. A mere string, as in `group["lr"]`, is none.

    Nor is `settings.betas`, where objects other than the point are known to have the attribute.
    """
    strings, attributes, takes_all = _names_in_use(sources)
    if _AS_DICT in attributes and (takes_all or name in strings):
        return True
    for node in (node for source in sources for node in ast.walk(python_source.parse(source))):
        match node:
            case ast.Attribute(owner, attr) if attr == name:
                if not is_common_attribute or ast.unparse(owner) in _USUAL_NAMES:
                    return True
            case ast.Call(ast.Name("getattr" | "hasattr"), [_, key, *_]):
                if key.value == name if isinstance(key, ast.Constant) else name in strings:
                    return True
    return False


def _names_in_use(sources: Iterable[bytes]) -> tuple[set[str], set[str], bool]:
    """Its strings, its attributes' names, and whether it takes all of some dict's values."""
    nodes = [node for source in sources for node in ast.walk(python_source.parse(source))]
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    unpacks = any(isinstance(node, ast.keyword) and node.arg is None for node in nodes)
    strings = {value for value in constants if isinstance(value, str) and value.isidentifier()}
    return strings, attributes, unpacks or bool(attributes & {"items", "values", "update"})
