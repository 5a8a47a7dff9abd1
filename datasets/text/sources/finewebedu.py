"""FineWeb-Edu's `sample-10BT`, from the Hugging Face hub or from a local copy."""

import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from timetrial.common.errors import CommandError, UsageError, require
from timetrial.datasets import host, locks
from timetrial.datasets.text.sources import columnar, listing
from timetrial.datasets.text.sources.source import Part, Source, bad_input

_REPOSITORY = "HuggingFaceFW/fineweb-edu"
_SAMPLE = "sample/10BT"
_FILE_NAMES = [f"{index:03d}_00000.parquet" for index in range(14)]
_NUM_DOCUMENTS = 9_672_101
_TEXT_PER_FILE_BYTE = 1.6  # An estimate: the hub lists only compressed sizes.
_TIMEOUT_SEC = 10
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)


def open_hub(begun_at: str | None = None) -> Source:
    """Files are downloaded as they are reached, into the hub's own cache.

    `begun_at` is the revision of the work to be continued. New work takes the latest.
    """
    hub = require("huggingface_hub", "data")
    require("pyarrow", "data")
    address = f"{hub.HfApi().endpoint}/api/datasets/{_REPOSITORY}"
    try:
        revision = begun_at or _get(hub, address).json()["sha"]
        entries = _parquet_files(hub, f"{address}/tree/{revision}/{quote(_SAMPLE, safe='')}")
    except Exception as error:  # Which errors the client raises depends on its HTTP library.
        cause = bad_input(f"can't list {_REPOSITORY} on the hub", error)
        advice = "For a local copy, use --source=finewebedu:FOLDER."
        if begun_at:
            advice = f"--data_dir began with revision {begun_at}. A new one takes the latest."
        raise UsageError(f"{cause}\n{advice}") from None
    if not entries:
        raise UsageError(f"{_REPOSITORY} has no Parquet files in {_SAMPLE} at {revision}.")
    return Source(
        kind="finewebedu",
        flags="--source=finewebedu",
        parts=[_hub_part(hub, entry, revision) for entry in entries],
        origin={"repository": _REPOSITORY, "folder": _SAMPLE, "revision": revision},
        is_whole=lambda *_: [posixpath.basename(e.path) for e in entries] == _FILE_NAMES,
        download_dir=host.absolute(hub.constants.HF_HUB_CACHE),
    )


def _get(hub: Any, url: str) -> Any:
    """`HfApi` makes these requests without a retry, and its listings take no time limit."""
    response = hub.utils.http_backoff(
        "GET",
        url,
        headers=hub.utils.build_hf_headers(),
        timeout=_TIMEOUT_SEC,
        retry_on_status_codes=_RETRIED_STATUSES,
    )
    hub.utils.hf_raise_for_status(response)
    return response


def _parquet_files(hub: Any, url: str | None) -> list[Any]:
    entries = []
    while url:
        page = _get(hub, url)
        entries += [hub.hf_api.RepoFile(**e) for e in page.json() if e["path"].endswith(".parquet")]
        url = page.links.get("next", {}).get("url")
    return sorted(entries, key=lambda entry: entry.path)


def _hub_part(hub: Any, entry: Any, revision: str) -> Part:
    address = {"filename": entry.path, "repo_type": "dataset", "revision": revision}

    def read() -> Iterator[str]:
        try:
            with locks.for_the_hub():
                path = hub.hf_hub_download(_REPOSITORY, **address)
        except Exception as error:
            cause = bad_input(f"can't download {entry.path}", error)
            raise CommandError(f"{cause} The same command will continue.") from None
        return columnar.read_parquet(Path(path), "text")

    cached = isinstance(hub.try_to_load_from_cache(_REPOSITORY, **address), str)
    text_bytes = int(entry.size * _TEXT_PER_FILE_BYTE)
    return Part(entry.path, entry.blob_id, text_bytes, read, None, 0 if cached else entry.size)


def open_copy(folder: Path) -> Source:
    """`folder` holds the Parquet files, or is a download of the repository."""
    sample = folder / _SAMPLE if (folder / _SAMPLE).is_dir() else folder
    paths = sorted(path for path in listing.walk(sample) if path.suffix.lower() == ".parquet")
    if not paths:
        raise UsageError(f"no .parquet files in {sample}.")
    rows = sum(map(columnar.count_parquet_rows, paths))
    whole = [path.name for path in paths] == _FILE_NAMES and rows == _NUM_DOCUMENTS
    if not whole:
        host.notify(
            f"This is not the whole sample-10BT: it has {rows:,} documents in {len(paths)} files, "
            f"not {_NUM_DOCUMENTS:,} in {_FILE_NAMES[0]} to {_FILE_NAMES[-1]}."
        )
    return Source(
        kind="finewebedu",
        flags=f"--source=finewebedu:{folder}",
        parts=[columnar.parquet_part(path, "text") for path in paths],
        origin={"files": len(paths), "documents": rows},
        is_whole=lambda *_: whole,
    )
