"""Notices state that a plug-in keeps in its modules' globals, which no checkpoint holds."""

from collections.abc import Iterator, Mapping
from typing import Any

from timetrial.common import python_source
from timetrial.runners.checkpoints import digests
from timetrial.runners.checkpoints.codec import Codec
from timetrial.runners.plugins.plugin_files import Sources


class ModuleState:
    def __init__(self, sources: Sources, codec: Codec) -> None:
        self._sources = sources
        self._initial = self._digests(codec)

    def changed(self, codec: Codec) -> dict[str, str]:
        """A digest of each global whose data training has changed."""
        nothing = digests.of(None, codec)
        now, known = self._digests(codec), {name.partition(":")[0] for name in self._initial}
        # A module that was imported since is as a new process will import it.
        self._initial |= {name: now[name] for name in now if name.partition(":")[0] not in known}
        return {name: now[name] for name in now if now[name] != self._initial.get(name, nothing)}

    def lost(self, saved: Mapping[str, str], codec: Codec) -> list[str]:
        """Those of `changed` that restoring didn't bring back, as through a load_state_dict."""
        now = self._digests(codec) if saved else {}
        return [
            f"the global {name.partition(':')[2]} of {name.partition(':')[0]}"
            for name in saved
            if now.get(name) != saved[name]
        ]

    def _digests(self, codec: Codec) -> dict[str, str]:
        own = {module.__name__ for module in self._sources.modules().values()}
        return {name: digests.of(value, codec, own) for name, value in self._globals()}

    def _globals(self) -> Iterator[tuple[str, Any]]:
        for file, module in self._sources.modules().items():
            imported = python_source.names_bound_by_imports(self._sources.contents[file])
            for name, value in list(vars(module).items()):
                if not name.startswith("__") and name not in imported:
                    yield f"{file}:{name}", value
