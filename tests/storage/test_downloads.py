"""A gated model says how to get access, and a signed URL is neither printed nor stored."""

import http.server
import os
import threading
from pathlib import Path

import pytest
from helpers import command, command_here, train_here

SECRET = "Signature=s3cr3t"


@pytest.fixture
def server(finished_run):
    """Serve a teacher to whoever has the signature, and refuse all else."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            content = (finished_run / "teacher_checkpoint.pth").read_bytes() if self.path.endswith(SECRET) else b""
            self.send_response(200 if content else server.refusal)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.refusal, server.url = [], 403, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_the_query_of_a_url_is_in_no_message_and_no_file(server, photos):
    url = f"{server.url}/dinov3_vits16.pth?Policy=1&{SECRET}"
    printed = train_here(photos, "run", "--init", url, "--steps", 2, "--stop-at", 1, "evaluation.knn_every=0")
    assert "DINOv3 License" in printed
    printed += train_here(photos, "run", "--init", url, "--steps", 2, "evaluation.knn_every=0")
    scored = ("--data", photos, "--output-dir", "scores", "train.num_workers=0")
    printed += command_here("evaluate", "knn", "--weights", url, "--baseline", url, *scored)
    expired = command_here("evaluate", "knn", "--weights", f"{url}0", *scored, status=2)
    assert "expires" in expired
    assert len(server.paths) == 2
    assert "s3cr3t" not in printed + expired
    assert not [path for path in Path().rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_model_says_how_to_get_access_and_no_other_is_tried(status, server, tmp_path):
    server.refusal = status
    hub = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
    arguments = ("--weights", "dinov3_vits16", "--format", "hf", "--output-dir", "out")
    printed = command("export", *arguments, status=2, env=os.environ | hub)
    for words in ("https://huggingface.co/facebook/dinov3-vits16-pretrain-lvd1689m", "hf auth login", "DINOv3 License"):
        assert words in printed
    assert all("facebook/dinov3-vits16-pretrain-lvd1689m" in path for path in server.paths if "/models/" in path)
