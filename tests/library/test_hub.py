"""Downloads, from a mock hub on the loopback interface."""

import hashlib
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from library.folders import write_folder

from tunefork.errors import DownloadError, ModelError
from tunefork.library.resolve import resolve_model
from tunefork.weights.gguf_file import read_gguf

SHARDS = {f"Q8_0/tiny-Q8_0-0000{n}-of-00002.gguf": bytes([n]) * 1000 for n in (1, 2)}
GGUFS = {"tiny-Q4_K_M.gguf": b"four" * 1000, **SHARDS}


class MockHub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers["User-Agent"]))
        repo, _, rest = self.path.removeprefix("/api/models").removeprefix("/").partition("/resolve/")
        if repo not in hub.repos:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if not rest:
            listing = {"id": repo, "sha": hub.revision, "siblings": [{"rfilename": name} for name in hub.repos[repo]]}
            return self.reply(200, {}, json.dumps(listing).encode())
        if hub.gated:
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        content = hub.repos[repo][rest.partition("/")[2]]
        headers = {"X-Repo-Commit": hub.revision, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        return self.reply(200, headers, bytes(len(content)) if hub.corrupt else content)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.repos, server.requests = {"owner/tiny": dict(GGUFS)}, []
        server.revision, server.gated, server.corrupt = "a" * 40, False, False
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "shared-cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def downloads(hub):
    return sorted(
        path.rpartition("/")[2] for method, path, _ in hub.requests if method == "GET" and "/resolve/" in path
    )


def test_a_catalog_id_fetches_only_what_it_needs_and_then_needs_no_hub(hub, tmp_path, capsys):
    needed = files_of(write_folder(tmp_path / "source", shards=2))
    unneeded = dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json"], b"no")
    hub.repos["HuggingFaceTB/SmolLM2-135M-Instruct"] = needed | unneeded
    model = resolve_model("SmolLM2-135M")
    assert model.name == "smollm2-135m" and read_gguf(model.path).tensors
    assert downloads(hub) == sorted(needed)
    assert not any("torch/" in agent or "agent/" in agent for *_, agent in hub.requests)
    output = capsys.readouterr()
    assert output.out == "" and "Downloading" in output.err

    hub.requests.clear()
    assert resolve_model("huggingfacetb/smollm2-135m-instruct").path == model.path
    assert resolve_model("smollm2-135m:f16").path != model.path
    code = (
        "import sys; from tunefork.library.resolve import resolve_model; resolve_model('smollm2-135m');"
        "sys.exit(bool({'gguf', 'huggingface_hub'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert hub.requests == []


def test_an_unknown_family_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    hub.repos["owner/novel"] = files_of(write_folder(tmp_path / "source", model_type="novel"))
    with pytest.raises(ModelError, match="novel"):
        resolve_model("owner/novel")
    assert "config.json" in downloads(hub) and "model.safetensors" not in downloads(hub)


def test_gguf_variants(hub):
    assert resolve_model("owner/tiny").path.read_bytes() == GGUFS["tiny-Q4_K_M.gguf"]
    assert downloads(hub) == ["tiny-Q4_K_M.gguf"]
    split = resolve_model("owner/tiny:Q8_0")
    assert split.name == "owner/tiny:q8_0"
    assert sorted(files_of(split.path.parent).values()) == sorted(SHARDS.values())
    with pytest.raises(ModelError, match=r"q4_k_m, q8_0$"):
        resolve_model("owner/tiny:q6_k")


def test_a_new_revision_leaves_earlier_downloads_usable(hub):
    first = resolve_model("owner/tiny")
    hub.revision, hub.repos["owner/tiny"] = "0" * 40, {"tiny-Q4_K_M.gguf": b"new", "tiny-Q6_K.gguf": b"six"}
    assert resolve_model("owner/tiny:q6_k").path.read_bytes() == b"six"
    hub.requests.clear()
    assert resolve_model("owner/tiny") == first and hub.requests == []


def test_first_runs_at_once_download_once(hub):
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(resolve_model, ["owner/tiny"] * 3))) == 1
    assert downloads(hub) == ["tiny-Q4_K_M.gguf"]


def test_damage_in_transit_or_on_disk_is_not_kept(hub, models):
    hub.corrupt = True
    with pytest.raises(DownloadError, match="arrived damaged"):
        resolve_model("owner/tiny")
    assert not list(models.rglob("*.gguf"))
    hub.corrupt = False
    resolve_model("owner/tiny").path.write_bytes(b"cut")
    assert resolve_model("owner/tiny").path.read_bytes() == GGUFS["tiny-Q4_K_M.gguf"]


def refusal(model, kind=DownloadError):
    with pytest.raises(kind) as caught:
        resolve_model(model)
    assert len(str(caught.value).splitlines()) == 1
    return str(caught.value)


def test_refusals(hub, monkeypatch):
    assert "not a file or folder, and http://127.0.0.1" in refusal("owner/absent")
    hub.repos["owner/escape"] = {"../outside.gguf": b"", "/root.gguf": b"", "C:drive.gguf": b""}
    assert "holds no model" in refusal("owner/escape", ModelError)
    hub.repos["owner/half"] = dict([SHARDS.copy().popitem()])
    assert "lacks the file Q8_0/tiny-Q8_0-00001-of-00002.gguf" in refusal("owner/half")
    hub.gated = True
    assert "is gated" in refusal("owner/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refusal("owner/tiny")


@pytest.mark.parametrize("listens", [False, True])
def test_no_network(hub, monkeypatch, listens):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "Check the network" in refusal("owner/tiny")
