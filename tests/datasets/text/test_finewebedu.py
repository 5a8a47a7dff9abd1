"""The hub's data sets are stood in for by Parquet files of the same schema, on loopback."""

import hashlib
import http.server
import json
import os
import re
import signal
import subprocess
import sys
import threading
import types
import urllib.parse

import data_samples as samples
import pytest

from timetrial.datasets.text.shards import open_dataset
from timetrial.datasets.text.sources import finewebedu

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
tokenizers = pytest.importorskip("tokenizers")

REVISION = "0123456789abcdef" * 2 + "01234567"
TEXTS = samples.texts(14 * 10)
IMPATIENT = """
import sys, time
from timetrial.datasets.text.sources import finewebedu
from timetrial.runners import dispatch
finewebedu._TIMEOUT_SEC, time.sleep = 1, lambda seconds: None
sys.exit(dispatch.main())
"""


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
    """`faults` maps a piece of a request to what its next few get: a status, or "stall"."""
    state = types.SimpleNamespace(downloads=[], refused="nothing", faults={}, head=REVISION)
    state.stalled, over = threading.Event(), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
            request = f"{self.command} {path}"
            due = (
                left for piece, left in state.faults.items() if re.search(piece, request) and left
            )
            fault = next(due, [None]).pop(0)
            if fault == "stall" and "/api/" in path:
                over.wait(30)
                return
            failed = state.refused in path or isinstance(fault, int)
            body = None if failed else answer(path, self.command)
            self.send_response(200 if body is not None else fault or 404)
            self.send_header(
                "X-Repo-Commit", next(iter(re.findall("[0-9a-f]{40}", path)), REVISION)
            )
            if "/tree/" in path and not path.endswith("/more"):
                self.send_header("Link", f'<http://{self.headers["Host"]}{path}/more>; rel="next"')
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if fault == "stall":
                self.wfile.write(body[:100])
                state.stalled.set()
                over.wait(30)
            elif self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    def answer(path, method):
        name = "datasets/HuggingFaceFW/fineweb-edu"
        if path == f"/api/{name}":
            return json.dumps({"id": "HuggingFaceFW/fineweb-edu", "sha": state.head}).encode()
        if path.removesuffix("/more") == f"/api/{name}/tree/{REVISION}/sample/10BT":
            entries = [
                {"path": f"sample/10BT/{file.name}", "size": file.stat().st_size, "oid": file.name}
                for file in repository.glob("*/*/*")
            ]
            page = entries[5:] if path.endswith("/more") else entries[:5]
            return json.dumps([{"type": "file", **entry} for entry in page]).encode()
        if path.startswith(f"/{name}/resolve/{REVISION}/"):
            file = repository / path.partition(f"{REVISION}/")[2]
            state.downloads += [file.name] * (method == "GET")
            return file.read_bytes()
        if path == "/openai-community/gpt2/resolve/main/tokenizer.json":
            return samples.gpt2_file().read_bytes()
        return None

    def start(tokenizer):
        environment = {
            **os.environ,
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_CACHE": str(tmp_path / "hub/cache"),
            "HF_HUB_OFFLINE": "0",
        }
        command = [sys.executable, "-c", IMPATIENT, "prepare", "--source=finewebedu"]
        command += [f"--data_dir={tmp_path}/data", f"--tokenizer={tokenizer}"]
        return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)

    def prepare(tokenizer):
        with start(tokenizer) as process:
            stderr = process.communicate()[1]
        return types.SimpleNamespace(returncode=process.returncode, stderr=stderr)

    state.start, state.prepare = start, prepare
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield state
        over.set()
        server.shutdown()


def gpt2_split():
    library = tokenizers.Tokenizer.from_file(str(samples.gpt2_file()))
    library = library.compile() if hasattr(library, "compile") else library
    return [
        library.encode("".join(f"{text}<|endoftext|>" for text in documents)).ids
        for documents in samples.expected_split(TEXTS)
    ]


@pytest.mark.slow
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


@pytest.mark.slow
def test_each_request_is_tried_again(hub, tmp_path):
    samples.gpt2_file()
    hub.faults = {
        "HEAD .*tokenizer.json": [429, 429],
        "GET .*tokenizer.json": [429],
        "/api/.*fineweb-edu$": [429, "stall", 503],
        "/tree/": [429, "stall"],
        "HEAD .*003_00000": [429, 502],
        "GET .*003_00000": [429],
    }
    result = hub.prepare("gpt2")
    assert result.returncode == 0, result.stderr
    assert not any(hub.faults.values()) and open_dataset(str(tmp_path / "data")).complete


def test_a_hub_that_stays_busy_is_given_up_on(hub):
    hub.faults = {"/api/": [429] * 100}
    result = hub.prepare("bytes")
    assert (result.returncode, len(hub.faults["/api/"])) == (2, 94)
    assert "on the hub: 429" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_sigterm_leaves_no_partial_file_and_the_revision_is_kept(hub, tmp_path):
    hub.faults = {"GET .*002_00000": ["stall"]}
    with hub.start("bytes") as process:
        assert hub.stalled.wait(30)
        assert list((tmp_path / "hub").rglob("*.incomplete"))
        process.terminate()
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == -signal.SIGTERM
    assert not list((tmp_path / "hub").rglob("*.incomplete"))

    hub.head = "f" * 40  # The stand-in has no files there.
    for _ in ("resumed", "finished already"):
        assert hub.prepare("bytes").returncode == 0
    data = open_dataset(str(tmp_path / "data"))
    assert samples.stored_split(data) == samples.expected_split(TEXTS)
    assert [path.name for path in (tmp_path / "data").glob("token_*")] == ["token_manifest.json"]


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
