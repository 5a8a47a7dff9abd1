"""Which installed distribution a package belongs to, and its version."""

import hashlib
import importlib.metadata
import itertools
import json
import re
import urllib.parse
import urllib.request
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any


def versions(package: str, file: Path, is_hashed: bool = False) -> dict[str, str]:
    """`{distribution: version}` for the package whose own file that is.

    A library from a folder or a repository can change under one version, or have none. So it gets
    a digest under `<name> (source)`, unless its source `is_hashed` already.
    """
    root = file.parents[package.count(".") + (file.stem == "__init__")]
    owner = _beside(package, root, file)
    # A folder's own egg-info has no METADATA, and neither has Debian's.
    is_built = owner and (owner.read_text("METADATA") or root.name.endswith("-packages"))
    if owner is None and not is_hashed:
        editable = (each for each in importlib.metadata.distributions() if _is_from(each, file))
        owner = next((each for each in editable if _claims(each, package)), None)
    found = {owner.name: owner.version} if owner else {}
    if is_hashed or (owner and is_built and not _origin(owner).keys() & {"dir_info", "vcs_info"}):
        return found
    return found | {f"{owner.name if owner else package} (source)": _digest(file)}


def _beside(package: str, root: Path, file: Path) -> Distribution | None:
    listed = f"\n{file.relative_to(root).as_posix()},"
    namesakes = importlib.metadata.distributions(name=package, path=[str(root)])
    every = [*importlib.metadata.distributions(path=[str(root)])]
    by_files = (
        each
        for each in itertools.chain(namesakes, every)
        if listed in f"\n{each.read_text('RECORD')}"
    )
    return next(itertools.chain(by_files, (e for e in every if _claims(e, package))), None)


def _claims(distribution: Distribution, package: str) -> bool:
    """For one that doesn't list its files."""
    if names := distribution.read_text("top_level.txt"):
        return package.partition(".")[0] in names.split()
    return _plain(distribution.name or "") == _plain(package)


def _plain(name: str) -> str:
    return re.sub(r"[-_.]", "", name).lower()


def _is_from(distribution: Distribution, file: Path) -> bool:
    origin = _origin(distribution)
    folder = urllib.request.url2pathname(urllib.parse.urlparse(origin.get("url", "")).path)
    return "dir_info" in origin and file.resolve().is_relative_to(Path(folder).resolve())


def _origin(distribution: Distribution) -> dict[str, Any]:
    return json.loads(distribution.read_text("direct_url.json") or "{}")


def _digest(file: Path) -> str:
    files = sorted(file.parent.rglob("*.py")) if file.stem == "__init__" else [file]
    content = b"\0".join(each.read_bytes() for each in files if each.is_file())
    return hashlib.sha256(content).hexdigest()[:16]
