"""TensorFlow Datasets, read without TensorFlow: ArrayRecord, Parquet or TFRecord files."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timetrial.common.errors import UsageError, require
from timetrial.datasets import host, tfrecords
from timetrial.datasets.text.sources import columnar, tfds_guard
from timetrial.datasets.text.sources.source import Part, Source, bad_input, checked_text, find_field


def is_prepared(folder: Path) -> bool:
    return (folder / "dataset_info.json").is_file() and (folder / "features.json").is_file()


def open_source(name: str, field: str) -> Source:
    """`name` is a prepared folder, or a name for TFDS to find, download and prepare."""
    tfds = require("tensorflow_datasets", "data")
    folder = host.absolute(name)
    try:
        if is_prepared(folder):
            name, builder = str(folder), tfds.builder_from_directory(folder)
        else:
            builder = _named(tfds, name, field)
        feature = find_field(builder.info.features.keys(), field)
        split = _split(list(builder.info.splits))
        shards = builder.info.splits[split].file_instructions
        parts = [_part(builder.info, shard, feature) for shard in shards]
        if not parts:
            raise ValueError(f"the split {split!r} is empty")
        next(parts[0].read(), None)
    except UsageError:
        raise
    except Exception as error:  # A data set's own code runs here, and may raise anything.
        raise bad_input(f"tfds:{name}", error) from None
    flags = f"--source=tfds:{name}" + ("" if field == "text" else f" --text_field={field}")
    return Source("tfds", flags, parts, {"name": builder.info.full_name, "split": split})


def _named(tfds: Any, name: str, field: str) -> Any:
    if name.startswith(("/", ".", "~")):
        raise ValueError("no dataset_info.json and features.json here. Name the version's folder")
    builder = tfds.builder(name)
    if not builder.is_prepared():
        find_field(builder.info.features.keys(), field)
        _build(tfds, builder)
    return builder


def _build(tfds: Any, builder: Any) -> None:
    lacks_tensorflow = importlib.util.find_spec("tensorflow") is None
    if lacks_tensorflow:
        tfds_guard.install(builder)
    try:
        # The ready-made copies in TFDS's bucket would need Google credentials or TensorFlow.
        builder.download_and_prepare(
            file_format="array_record",
            download_config=tfds.download.DownloadConfig(try_download_gcs=False),
        )
    except Exception as error:
        if lacks_tensorflow and "No module named 'tensorflow'" in str(error):
            raise tfds_guard.needs_tensorflow(builder, "be built") from None
        raise


def _split(names: list[str]) -> str:
    if "train" not in names and len(names) != 1:
        raise ValueError(f"no split 'train' among {names}")
    split = "train" if "train" in names else names[0]
    if len(names) > 1:
        host.notify(f"Reading only the split {split!r}. Validation documents are drawn from it.")
    return split


def _part(info: Any, shard: Any, feature: str) -> Part:
    path = Path(shard.filename)
    file_format = info.file_format.value if info.file_format else "tfrecord"
    if file_format not in _READERS:
        raise ValueError(f"can't read {file_format} files, only {', '.join(_READERS)}")

    def read() -> Iterator[str]:
        count = 0
        try:
            for record in _READERS[file_format](path):
                yield checked_text(info.features.deserialize_example_np(record)[feature])
                count += 1
        except UsageError:
            raise
        except Exception as error:  # Each format and feature has errors of its own.
            raise bad_input(f"{path}, record {count + 1}", error) from None
        if count != shard.examples_in_shard:
            raise UsageError(f"{path} has {count:,} records, not {shard.examples_in_shard:,}.")

    return Part(str(path), host.file_version(path), path.stat().st_size, read)


def _array_records(path: Path) -> Iterator[bytes]:
    reader = require("array_record.python.array_record_module", "data").ArrayRecordReader(str(path))
    try:
        for _ in range(reader.num_records()):
            yield reader.read()
    finally:
        reader.close()  # Raises what opening or reading kept quiet about.


def _parquet_records(path: Path) -> Iterator[bytes]:
    with columnar.open_parquet(path) as file:
        for batch in file.iter_batches(256):
            yield from batch.column(0).to_pylist()


_READERS = {"array_record": _array_records, "parquet": _parquet_records, "tfrecord": tfrecords.read}
