"""A stand-in for `vllm serve` on the loopback interface, with scripted replies."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from vllm_kvslice.servers.server import Server


class Refusal(Exception):
    """A script raises it to answer with status 400."""


@contextmanager
def scripted(reply, folder, metrics=lambda: "", max_model_len=None):
    """`reply` gets a request's body. It returns the response's, or an iterator of events."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            models = {"data": [{"id": "scripted", "max_model_len": max_model_len}]}
            self.send(200, [json.dumps(models) if self.path == "/v1/models" else metrics()])

        def do_POST(self):
            try:
                result = reply(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            except Refusal as refusal:
                return self.send(400, [json.dumps({"error": {"message": str(refusal)}})])
            if isinstance(result, dict):
                return self.send(200, [json.dumps(result)])
            self.send(200, (f"data: {json.dumps(event)}\n\n" for event in result))

        def send(self, status, parts):
            with suppress(ConnectionError):  # the client gave up after another request failed
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                for part in parts:
                    self.wfile.write(part.encode())

        def log_message(self, *arguments):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 128

    (folder / "log").touch()
    with Listener(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        try:
            running = SimpleNamespace(poll=lambda: None, wait=lambda seconds: None, returncode=None)
            running.terminate = lambda: None
            server = Server(running, listener.server_port, folder / "log")
            server.model_name = "scripted"
            yield server
        finally:
            listener.shutdown()


def stream(body):
    """The events of a completion that is sent as its first token and then the rest."""
    for _ in range(2):
        for index in range(body["n"]):
            yield {"choices": [{"index": index, "text": ""}]}
    yield {"choices": [], "usage": {"completion_tokens": body["n"] * body["max_tokens"]}}
