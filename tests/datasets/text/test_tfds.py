import functools
import http.server
import importlib.util
import json
import threading
import types
import zipfile
from pathlib import Path

import data_samples as samples
import pytest

from timetrial.common.errors import UsageError
from timetrial.workloads.task import Items

tfds = pytest.importorskip("tensorflow_datasets")
TEXTS = samples.texts()


class TimetrialNotes(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    pkg_dir_path = Path(__file__).parent

    def _info(self):
        features = {"body": tfds.features.Text(), "label": tfds.features.ClassLabel(num_classes=2)}
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, dl_manager):
        splits = {"train": TEXTS, "test": samples.texts(5, seed=1)}
        return {name: self._generate_examples(texts) for name, texts in splits.items()}

    def _generate_examples(self, documents):
        return ((index, {"body": text, "label": 0}) for index, text in enumerate(documents))


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch, tmp_path):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))


def build(folder, file_format):
    if file_format == "tfrecord" and importlib.util.find_spec("tensorflow") is None:
        return rewritten_as_tfrecord(build(folder, "array_record"))
    builder = TimetrialNotes(data_dir=folder, file_format=file_format)
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
    builder.download_and_prepare(download_config=config)
    return Path(builder.data_dir)


def rewritten_as_tfrecord(folder):
    """TFDS needs TensorFlow to write this format, and TensorBoard doesn't."""
    writers = pytest.importorskip("tensorboard.summary.writer.record_writer")
    from array_record.python.array_record_module import ArrayRecordReader

    for path in list(folder.glob("*.array_record-*")):
        with path.with_name(path.name.replace("array_record", "tfrecord")).open("wb") as file:
            for record in ArrayRecordReader(str(path)).read_all():
                writers.RecordWriter(file).write(record)
        path.unlink()
    info = json.loads((folder / "dataset_info.json").read_text())
    (folder / "dataset_info.json").write_text(json.dumps({**info, "fileFormat": "tfrecord"}))
    return folder


@pytest.mark.parametrize("file_format", ["array_record", "parquet", "tfrecord"])
def test_a_prepared_folder_is_read_whole_or_refused(tmp_path, file_format):
    folder = build(tmp_path / "built", file_format)
    data = samples.run_prepare(folder, tmp_path / "data", "--text_field=body")
    assert (data.source, data.complete) == ("tfds", True)
    assert samples.stored_split(data) == samples.expected_split(TEXTS)

    shard = sorted(folder.glob("*-train.*"))[1]
    whole = shard.read_bytes()
    for damaged in (whole[: len(whole) // 2], b""):
        shard.write_bytes(damaged)
        with pytest.raises(UsageError, match=shard.name):
            samples.run_prepare(f"tfds:{folder}", tmp_path / "other", "--text_field=body")


def test_a_data_source_gives_a_users_workload_its_items(tmp_path):
    source = tfds.builder_from_directory(build(tmp_path, "array_record")).as_data_source("train")
    items = Items(source, lambda item, rng: (len(item["body"]), item["label"]))
    lengths = items.read_fixed(range(len(TEXTS)))["inputs"]
    assert lengths.tolist() == [len(text.encode()) for text in TEXTS]


def test_a_name_is_built_once(tmp_path, monkeypatch):
    for name in ("first", "second"):
        data = samples.run_prepare("tfds:timetrial_notes", tmp_path / name, "--text_field=body")
        assert samples.stored_split(data) == samples.expected_split(TEXTS)
        assert list((tmp_path / "tfds/timetrial_notes/1.0.0").glob("*.array_record-*"))
        monkeypatch.setattr(TimetrialNotes, "_generate_examples", None)


def test_mistakes_are_short_messages(tmp_path):
    folder = build(tmp_path / "built", "array_record")
    for source, field, message in [
        (folder, "text", "no field 'text'.*'body'"),
        (folder, "label", "record 1: the text field holds int"),
        (f"tfds:{folder.parent}", "body", "Name the version's folder"),
        ("tfds:timetrial_notes", "text", "no field 'text'"),
        ("tfds:timetrial_nothing", "text", "timetrial_nothing not found"),
    ]:
        with pytest.raises(UsageError, match=message) as raised:
            samples.run_prepare(source, tmp_path / "data", f"--text_field={field}")
        assert len(str(raised.value).splitlines()) == 1
    assert not (tmp_path / "tfds/timetrial_notes").exists()


without_tensorflow = pytest.mark.skipif(
    importlib.util.find_spec("tensorflow") is not None, reason="needs TensorFlow to be absent"
)


class TimetrialFetched(TimetrialNotes):
    url = ""

    def _split_generators(self, dl_manager):
        with zipfile.ZipFile(dl_manager.download(self.url)) as archive:
            return {"train": self._generate_examples(json.loads(archive.read("notes.json")))}


class TimetrialUnpacked(TimetrialFetched):
    def _split_generators(self, dl_manager):
        return dl_manager.download_and_extract({"all": [self.url]})


class TimetrialStreamed(TimetrialFetched):
    def _split_generators(self, dl_manager):
        return dict(dl_manager.iter_archive(dl_manager.download(self.url)))


class TimetrialImporting(TimetrialFetched):
    def _split_generators(self, dl_manager):
        return tfds.core.utils.lazy_imports_utils.tensorflow.io


@pytest.fixture
def site(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "notes.zip", "w") as archive:
        archive.writestr("notes.json", json.dumps(TEXTS))
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/notes.zip"
        monkeypatch.setattr(TimetrialFetched, "url", url)
        yield types.SimpleNamespace(url=url, requests=requests)
        server.shutdown()


@without_tensorflow
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("unpacked", "open the archive notes.zip"),
        ("streamed", "open the archive notes.zip"),
        ("importing", "be built"),
    ],
)
def test_the_need_for_tensorflow_is_told_before_the_download(site, tmp_path, name, reason):
    with pytest.raises(UsageError, match=f"needs TensorFlow to {reason}: pip install"):
        samples.run_prepare(f"tfds:timetrial_{name}", tmp_path / "data", "--text_field=body")
    assert site.requests == []


@without_tensorflow
@pytest.mark.parametrize("known", ["split", "download"])
def test_so_is_a_size_over_what_tfds_sorts_in_memory(site, tmp_path, monkeypatch, known):
    size = tfds.core.shuffle.MAX_MEM_BUFFER_SIZE + 1
    if known == "split":
        splits = tfds.core.SplitDict([tfds.core.SplitInfo("train", [1], size)])
        monkeypatch.setattr(
            tfds.core.DatasetInfo, "initialize_from_bucket", lambda info: info.set_splits(splits)
        )
    else:
        listed = tfds.download.checksums.UrlInfo(tfds.core.utils.Size(size), "0" * 64, "notes.zip")
        monkeypatch.setattr(TimetrialFetched, "url_infos", {site.url: listed})
    with pytest.raises(UsageError, match=r"needs TensorFlow to build .* over 1,000 MiB"):
        samples.run_prepare("tfds:timetrial_fetched", tmp_path / "data", "--text_field=body")
    assert site.requests == []


@without_tensorflow
def test_a_builder_that_opens_its_own_archive_needs_no_tensorflow(site, tmp_path, capsys):
    data = samples.run_prepare("tfds:timetrial_fetched", tmp_path / "data", "--text_field=body")
    assert samples.stored_split(data) == samples.expected_split(TEXTS)
    assert "TensorFlow is not installed" in capsys.readouterr().err
