import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import torch

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import load_pipeline
from tests import tiny
from tests.loading import saved

COMMIT = "0" * 40


@pytest.fixture
def use_hub(monkeypatch, tmp_path):
    """Point the Hub's client at a port on loopback, and let it connect to no other."""
    from huggingface_hub import constants, hf_api
    from huggingface_hub.utils import _http

    def use(port):
        address = f"http://127.0.0.1:{port}"
        connect = socket.socket.connect

        def only_there(self, to):
            assert to == ("127.0.0.1", port)
            connect(self, to)

        monkeypatch.setattr(socket.socket, "connect", only_there)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.delattr(_http, "time")  # No waiting for retries.

    return use


def test_an_unreachable_hub(use_hub):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        use_hub(silent.getsockname()[1])
        with pytest.raises(UserError, match=r"cannot be downloaded from the Hub.*refused"):
            load_pipeline("owner/model", "cpu")


@pytest.fixture
def serve(use_hub):
    with ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        use_hub(hub.server_port)
        yield lambda handler: setattr(hub, "RequestHandlerClass", handler)
        hub.shutdown()


@pytest.mark.parametrize(("code", "message"), [("RepoNotFound", "no public model"), ("GatedRepo", "hf auth login")])
def test_a_hub_that_refuses(serve, code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    serve(Hub)
    with pytest.raises(UserError, match=message):
        load_pipeline("owner/model", "cpu")


def hub_with(folder, sent):
    """Serves `folder` under every name, and notes in `sent` each file that is downloaded."""
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = unquote(self.path).partition("/resolve/")[2].partition("/")[2]
            if "/tree/" in self.path:
                listed = [{"type": "file", "path": each, "size": len(files[each]), "oid": tags[each]} for each in files]
            else:
                listed = {"id": "owner/model", "sha": COMMIT, "siblings": [{"rfilename": each} for each in files]}
            body = files[name] if name else json.dumps(listed).encode()
            self.send_response(200)
            for header in {"X-Repo-Commit": COMMIT, "ETag": tags.get(name, ""), "Content-Length": len(body)}.items():
                self.send_header(*header)
            self.end_headers()
            return name, body

        def do_GET(self):
            name, body = self.do_HEAD()
            sent.append(name)
            self.wfile.write(body)

    return Hub


def weights_in(sent):
    return {name.partition("/")[0] for name in sent if name.endswith(".safetensors")}


def test_a_component_that_has_a_file_is_not_downloaded(serve):
    serve(hub_with(folder := tiny.folder(), sent := []))
    given = {name: next((folder / name).glob("*.safetensors")) for name in ("transformer", "text_encoder")}
    pipe = load_pipeline("owner/model", "cpu", **given)
    assert weights_in(sent) == {"vae"}
    torch.testing.assert_close(pipe.vae.state_dict(), tiny.build("wan").vae.state_dict())
    load_pipeline("owner/model", "cpu", vae="owner/model/vae/diffusion_pytorch_model.safetensors", int8=True)
    assert weights_in(sent) == {"vae", *given}


def test_wan_with_no_model_downloads_only_what_has_no_file(serve, tmp_path):
    given = saved.save_set(tmp_path, parts := saved.released_wan(in_channels=36))
    published = saved.released_wan(experts=1) | {"tokenizer": tiny.tokenizer(), "scheduler": tiny.wan().scheduler}
    type(tiny.wan())(**published).save_pretrained(tmp_path / "published")
    serve(hub_with(tmp_path / "published", sent := []))
    pipe = load_pipeline(device="cpu", transformer=given["transformer"], vae=given["vae"])
    assert weights_in(sent) == {"text_encoder"}
    assert (type(pipe).__name__, len(pipe.tokenizer)) == ("WanImageToVideoPipeline", len(tiny.tokenizer()))
    assert torch.equal(pipe.transformer_2.scale_shift_table, parts["transformer_2"].scale_shift_table)
