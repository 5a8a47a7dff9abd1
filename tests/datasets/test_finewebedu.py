"""The hub's data sets are stood in for by Parquet files of the same schema, on loopback."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import types
import urllib.parse

import data_samples as samples
import pytest

from timetrial.datasets.shards import open_dataset
from timetrial.datasets.sources import finewebedu

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
tokenizers = pytest.importorskip("tokenizers")

REVISION = "0123456789abcdef" * 2 + "01234567"
TEXTS = samples.texts(14 * 10)


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "fineweb-edu/sample/10BT"
    folder.mkdir(parents=True)
    strings = ["id", "dump", "url", "file_path", "language"]
    for index in range(14):
        columns = {"text": TEXTS[10 * index :][:10], **{name: [name] * 10 for name in strings}}
        columns |= {"language_score": [0.9] * 10, "token_count": [5] * 10}
        columns |= {"score": [3.2] * 10, "int_score": [3] * 10}
        parquet.write_table(pyarrow.table(columns), folder / f"{index:03d}_00000.parquet")
    return tmp_path / "fineweb-edu"


@pytest.fixture
def hub(repository, tmp_path):
    state = types.SimpleNamespace(downloads=[], refused="nothing")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
            body = None if state.refused in path else answer(path, self.command)
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", REVISION)
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    def answer(path, method):
        name = "datasets/HuggingFaceFW/fineweb-edu"
        if path == f"/api/{name}":
            return json.dumps({"id": "HuggingFaceFW/fineweb-edu", "sha": REVISION}).encode()
        if path == f"/api/{name}/tree/{REVISION}/sample/10BT":
            entries = [
                {"path": f"sample/10BT/{file.name}", "size": file.stat().st_size, "oid": file.name}
                for file in repository.glob("*/*/*")
            ]
            return json.dumps([{"type": "file", **entry} for entry in entries]).encode()
        if path.startswith(f"/{name}/resolve/{REVISION}/"):
            file = repository / path.partition(f"{REVISION}/")[2]
            state.downloads += [file.name] * (method == "GET")
            return file.read_bytes()
        return None

    def prepare(tokenizer):
        environment = {
            **os.environ,
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_CACHE": str(tmp_path / "hub/cache"),
            "HF_HUB_OFFLINE": "0",
        }
        command = [sys.executable, "-m", "timetrial.runners.dispatch", "prepare"]
        command += [
            "--source=finewebedu",
            f"--data_dir={tmp_path}/data",
            f"--tokenizer={tokenizer}",
        ]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    state.prepare = prepare
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield state
        server.shutdown()


def gpt2_split():
    library = tokenizers.Tokenizer.from_file(str(samples.gpt2_file()))
    library = library.compile() if hasattr(library, "compile") else library
    return [
        library.encode("".join(f"{text}<|endoftext|>" for text in documents)).ids
        for documents in samples.expected_split(TEXTS)
    ]


def test_from_the_hub_with_a_failed_download(hub, tmp_path):
    hub.refused = "009_00000"
    failed = hub.prepare(samples.gpt2_file())
    assert failed.returncode == 1 and "Traceback" not in failed.stderr
    assert "can't download sample/10BT/009_00000.parquet" in failed.stderr

    hub.refused = "nothing"
    assert hub.prepare(samples.gpt2_file()).returncode == 0
    data = open_dataset(str(tmp_path / "data"))
    assert (data.source, data.tokenizer, data.complete) == ("finewebedu", "gpt2", True)
    assert [samples.all_tokens(data.train), samples.all_tokens(data.validation)] == gpt2_split()
    assert hub.downloads == [f"{index:03d}_00000.parquet" for index in range(14)]
    origin = json.loads((tmp_path / "data/token_manifest.json").read_text())["origin"]
    assert origin["revision"] == REVISION


def test_a_hub_that_refuses_is_a_message_with_the_way_out(hub, tmp_path):
    hub.refused = "/api/"
    result = hub.prepare("bytes")
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 2)
    assert "--source=finewebedu:FOLDER" in result.stderr
    assert not (tmp_path / "data").exists()


def test_a_local_copy_defaults_to_gpt2_and_small_files_are_not_the_sample(repository, tmp_path):
    expected = gpt2_split()
    data = samples.run_prepare(f"finewebedu:{repository}", tmp_path / "data", tokenizer=None)
    assert (data.source, data.tokenizer, data.complete) == ("finewebedu", "gpt2", False)
    assert [samples.all_tokens(data.train), samples.all_tokens(data.validation)] == expected


def test_a_copy_is_complete_only_with_every_file_and_no_cut(repository, tmp_path, monkeypatch):
    monkeypatch.setattr(finewebedu, "_NUM_DOCUMENTS", len(TEXTS))
    source = f"finewebedu:{repository}/sample/10BT"
    assert samples.run_prepare(source, tmp_path / "whole").complete
    assert not samples.run_prepare(source, tmp_path / "cut", "--max_tokens=9000").complete
    (repository / "sample/10BT/013_00000.parquet").unlink()
    assert not samples.run_prepare(source, tmp_path / "short").complete
