"""Merges the saved state with what the plug-in's `load_state_dict` methods made of it.

The objects and keys that they built stay, since only they know what is particular to a process.
The saved values go into those, since loading may cast a tensor or leave out a counter. Whatever
referred to a saved object then refers to the one that was built in its place.
"""

import collections
import functools
import types
from collections.abc import Iterable
from typing import Any

from timetrial.runners.checkpoints import introspection
from timetrial.runners.checkpoints.codec import Codec

#: A container has `attributes`, `items`, or both. Items are a dict or a list.
_Contents = dict[str, Any]


class StateMerger:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._saved: dict[int, tuple[Any, _Contents]] = {}
        #: By the id of a saved container: the one that loading built in its place.
        self._built: dict[int, Any] = {}
        #: By the id of the loser of each such pair: the one that stays.
        self._instead: dict[int, Any] = {}
        self._paired: set[int] = set()

    def fill(self, target: Any, part: str, contents: Any) -> None:
        """Gives a container its saved `attributes` or `items`, and remembers them."""
        self._saved.setdefault(id(target), (target, {}))[1][part] = contents
        write(target, part, contents)

    def merge(self) -> None:
        """Call it after every `load_state_dict` has run."""
        # Other code holds on to what the framework's own loading replaces with equal copies.
        for target, contents in self._saved.values():
            for name in (
                self._codec.copied_by_loading(target) & contents.get("attributes", {}).keys()
            ):
                self._pair(contents["attributes"][name], getattr(target, name), keep_saved=True)
        for target, _ in self._saved.values():
            self._pair_parts(target, target, keep_saved=False)
        for target, contents in self._saved.values():
            stays = self.current(target)
            for part, saved in contents.items():
                if isinstance(saved, dict):
                    values = {self.current(key): self.current(item) for key, item in saved.items()}
                    built = _read(stays, part)
                    write(stays, part, values | {k: built[k] for k in built if k not in values})
                else:
                    write(stays, part, [self.current(item) for item in saved])

    def current(self, value: Any) -> Any:
        """The object that stands for a saved value after the merge."""
        if id(value) in self._instead or not self._instead:
            return self._instead.get(id(value), value)
        if isinstance(value, types.MethodType):
            owner = self.current(value.__self__)
            return value if owner is value.__self__ else types.MethodType(value.__func__, owner)
        if type(value) is functools.partial:
            function, arguments = self.current(value.func), self.current(value.args)
            if function is not value.func or arguments is not value.args:
                return functools.partial(function, *arguments, **value.keywords)
        if isinstance(value, tuple):
            items = [self.current(item) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return tuple.__new__(type(value), items)
        return value

    def _pair(self, saved: Any, built: Any, keep_saved: bool) -> None:
        if isinstance(saved, tuple) and isinstance(built, tuple):
            for pair in _side_by_side(saved, built):
                self._pair(*pair, keep_saved)
            return
        is_new = id(saved) in self._saved and id(built) not in self._saved
        is_alike = type(saved) is type(built) or (isinstance(saved, dict) and type(built) is dict)
        if not (is_new and is_alike) or self._paired & {id(saved), id(built)}:
            return
        self._paired |= {id(saved), id(built)}
        self._built[id(saved)] = built
        stays, goes = (
            (saved, built) if keep_saved or type(saved) is not type(built) else (built, saved)
        )
        self._instead[id(goes)] = stays
        self._pair_parts(saved, built, keep_saved)
        if stays is saved and isinstance(saved, dict):
            write(saved, "items", {})  # Its keys may be stale now.

    def _pair_parts(self, target: Any, built: Any, keep_saved: bool) -> None:
        if built is target and id(target) in self._built:
            return
        contents = self._saved[id(target)][1]
        for part, saved in contents.items():
            now = _read(built, part)
            if part == "items" and isinstance(saved, dict):
                contents[part] = saved = self._with_built_keys(saved, now)
            for pair in _side_by_side(saved, now):
                self._pair(*pair, keep_saved)

    def _with_built_keys(self, saved: dict[Any, Any], built: dict[Any, Any]) -> dict[Any, Any]:
        """If loading has put new keys for old ones, each item goes to the key that has its data."""
        old, new = [key for key in saved if key not in built], built.keys() - saved.keys()
        if not (old and new):
            return saved
        by_data = collections.defaultdict(list)
        for key in reversed(old):
            by_data[introspection.digest(saved[key], self._codec)].append(saved[key])

        def item(key: Any) -> Any:
            alike = (
                by_data[introspection.digest(built[key], self._codec)]
                if key in new
                else [saved[key]]
            )
            return alike.pop() if alike else built[key]

        return {key: item(key) for key in built}


def write(target: Any, part: str, contents: Any) -> None:
    """With the built-in classes' methods, as a subclass may be frozen."""
    if part == "attributes":
        for name, value in contents.items():
            object.__setattr__(target, name, value)
        return
    bases = (collections.OrderedDict, dict, set, collections.deque, list)
    base: Any = next(base for base in bases if isinstance(target, base))
    base.clear(target)
    (base.update if isinstance(target, dict | set) else base.extend)(target, contents)


def _read(target: Any, part: str) -> Any:
    if part == "items":
        return dict(target.items()) if isinstance(target, dict) else list(target)
    is_cell = isinstance(target, types.CellType)
    return introspection.captured(target, "cell") if is_cell else introspection.attributes(target)


def _side_by_side(saved: Any, built: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(saved, dict):
        return [(item, built[key]) for key, item in saved.items() if key in built]
    return zip(saved, built, strict=True) if len(saved) == len(built) else ()
