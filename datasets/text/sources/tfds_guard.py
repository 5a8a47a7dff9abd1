"""Stops a TFDS build that would fail for want of TensorFlow, before its download.

TFDS opens archives, and sorts a split of over 1,000 MiB, through `tf.io.gfile`. Its catalogue
doesn't say which files a configuration fetches, so each request is checked as it is made.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from timetrial.common.errors import UsageError
from timetrial.datasets import host

_IN_MEMORY_BYTES = 1000 * 2**20
_ARCHIVES = (".tar", ".tgz", ".gz", ".bz2", ".tbz2", ".tbz", ".tb2", ".zip")
_EXTRACTS = re.compile(r"\.(extract|iter_archive)\(")


def needs_tensorflow(builder: Any, reason: str) -> UsageError:
    return UsageError(
        f"tfds:{builder.name} needs TensorFlow to {reason}: pip install tensorflow-cpu. "
        "Or build it elsewhere, and name its folder."
    )


def install(builder: Any) -> None:
    """For a builder that is about to run where TensorFlow is not installed."""
    for name, split in builder.info.splits.items():
        if split.num_bytes > _IN_MEMORY_BYTES:
            raise needs_tensorflow(builder, f"build the split {name!r}, of over 1,000 MiB")
    host.notify(
        "TensorFlow is not installed. TFDS needs it to open archives and to build splits over "
        "1,000 MiB, and some data sets' own code uses it: pip install tensorflow-cpu."
    )
    make_manager = builder._make_download_manager

    def make_checked_manager(*arguments: Any, **keywords: Any) -> Any:
        manager = make_manager(*arguments, **keywords)
        manager.download = _checked(builder, manager.download, _extracts_later(builder))
        manager.download_and_extract = _checked(builder, manager.download_and_extract, True)
        return manager

    builder._make_download_manager = make_checked_manager


def _checked(builder: Any, download: Callable[[Any], Any], extracts: bool) -> Callable[[Any], Any]:
    def checked(url_or_urls: Any) -> Any:
        for url in _urls(url_or_urls):
            listed = (builder.url_infos or {}).get(url)
            name = (listed and listed.filename) or urlsplit(url).path.rpartition("/")[2]
            if extracts and name.endswith(_ARCHIVES):
                raise needs_tensorflow(builder, f"open the archive {name}")
            if listed and listed.size > _IN_MEMORY_BYTES and not builder.info.splits:
                raise needs_tensorflow(builder, f"build from {name}, of over 1,000 MiB")
        return download(url_or_urls)

    return checked


def _extracts_later(builder: Any) -> bool:
    """Whether the builder has TFDS open what it downloaded. Some use `zipfile` and need nothing."""
    try:
        return bool(_EXTRACTS.search(inspect.getsource(type(builder))))
    except (OSError, TypeError):
        return False


def _urls(request: Any) -> Iterator[str]:
    if isinstance(request, dict | list | tuple):
        for item in request.values() if isinstance(request, dict) else request:
            yield from _urls(item)
    else:
        yield str(getattr(request, "url", request))
