"""The hub's real client, against a small hub on this machine."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

import qjax
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.importers.hub.tokenizer import read_tokenizer

VOCABULARY = b"[UNK]\n[CLS]\n[SEP]\ngood\nGood\n"
REVISIONS = {
    "main": {"vocab.txt": VOCABULARY, "tokenizer_config.json": b'{"do_lower_case": false}'},
    "v1": {"vocab.txt": VOCABULARY, "tokenizer_config.json": b"{}"},
}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        *_, revision, name = self.path.split("/")
        content, hub = REVISIONS.get(revision, {}).get(name, b""), self.server
        # The client retries a 503 for many seconds, and then gives up as it does at once on this status.
        self.send_response(403 if name in hub.failing or "all" in hub.failing else 200 if content else 404)
        if not content and not hub.is_mirror and not hub.failing:
            self.send_header("X-Error-Code", "EntryNotFound" if revision in REVISIONS else "RevisionNotFound")
        self.send_header("X-Repo-Commit", hashlib.sha1(revision.encode()).hexdigest())
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *_):
        """Keeps the tests' output clean."""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.failing, server.is_mirror = (), False
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def token(name="hf:owner/model"):
    return read_tokenizer(Checkpoint(name)).encode(["Good"])[0].ids[1]


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_failure_is_no_absent_file_but_what_was_fetched_keeps_loading(hub, is_mirror, monkeypatch):
    hub.is_mirror, hub.failing = is_mirror, ["tokenizer_config.json"]
    with pytest.raises(qjax.QjaxError, match=r"ask for tokenizer_config\.json.*Try again"):
        token()
    hub.failing = ()
    assert token() == 4
    hub.failing = ["all"]
    assert token() == 4
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert token() == 4
    assert not Checkpoint("hf:owner/model").has("never_asked_for.json")
    with pytest.raises(qjax.QjaxError, match="HF_HUB_OFFLINE is set"):
        token("hf:owner/other")


def test_a_revision_is_pinned(hub):
    assert (token(), token("hf:owner/model@v1")) == (4, 3)
    with pytest.raises(qjax.QjaxError, match="no such revision as hf:owner/model@v2"):
        token("hf:owner/model@v2")
    with pytest.raises(qjax.QjaxError, match="after the @"):
        token("hf:owner/model@")
