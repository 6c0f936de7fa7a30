"""A `vllm serve` process of our own: start it, wait for it, ask it, and say why it failed."""

import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any

from vllm_kvslice import settings
from vllm_kvslice.errors import UserError
from vllm_kvslice.tools import secrets, server_arguments, server_log
from vllm_kvslice.tools.counters import Counters
from vllm_kvslice.tools.paths import Paths
from vllm_kvslice.tools.process import child, keep
from vllm_kvslice.tools.server_arguments import HOST, VLLM_SERVE

_POLL_SECONDS = 0.25
_ANSWER_SECONDS = 5
_STARTED = "Application startup complete"
_REQUEST_FAILED = "a request to vllm serve failed"
_POLLS_AFTER_START = 40
_ENVIRONMENT = {
    "VLLM_API_KEY": "",  # the server is ours alone
    "VLLM_CONFIGURE_LOGGING": "1",
    "VLLM_LOGGING_LEVEL": "INFO",  # reports quote the plugin's lines
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_RUST_FRONTEND": "0",  # that front end does not serve the plugin's metrics
    "PYTHONFAULTHANDLER": "1",  # a process that crashes names the signal in the log
    "PYTHONUNBUFFERED": "1",
}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_ports_in_use: set[int] = set()  # a server that is still starting has not yet taken its own


class Refused(Exception):
    """The server answered with an error. Its reason may quote the request."""


class Server:
    """A running process. `serve` makes one. No text from it shows a value in `hidden`."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        port: int,
        log_file: Path,
        hidden: Collection[str] = (),
    ) -> None:
        self.process = process
        self.url = f"http://{HOST}:{port}"
        self.log_file = log_file
        self.model_name = ""
        self.max_model_len: int | None = None
        self._hidden = hidden
        self._start_up_lines = 0

    def wait_until_ready(self, show: Callable[[str], object] = lambda line: None) -> None:
        """Block until it answers, passing the newest line of its log to `show` meanwhile."""
        patience = _POLLS_AFTER_START
        while True:
            self.check_start()
            lines = self.log_lines()
            try:
                with _DIRECT.open(f"{self.url}/v1/models", timeout=_ANSWER_SECONDS) as response:
                    model = json.load(response)["data"][0]
                self.model_name, self.max_model_len = model["id"], model.get("max_model_len")
                self._start_up_lines = len(lines)
                return
            except (OSError, HTTPException) as error:
                patience -= any(_STARTED in line for line in lines)
                if not patience:  # as with an API key or TLS in a --config file
                    what = f"vllm serve does not answer at {self.url}"
                    raise self._error(what, str(error)) from None
            show(lines[-1] if lines else "importing vLLM")
            time.sleep(_POLL_SECONDS)

    def check_start(self) -> None:
        if self.process.poll() is not None:
            raise self.failure("vllm serve did not start")

    def post(self, path: str, body: Mapping[str, Any]) -> dict[str, Any]:
        with self._reporting_refusals():
            return self.ask(path, body)

    def ask(self, path: str, body: Mapping[str, Any]) -> dict[str, Any]:
        """As `post`, but raises `Refused`, for a body that no message may quote."""
        data = json.dumps({"model": self.model_name, **body}).encode()
        return json.loads(self._request(path, data))

    def counters(self) -> Counters:
        with self._reporting_refusals():
            return Counters.parse(self._request("/metrics").decode())

    def paths(self) -> Paths:
        return Paths.from_counters(self.counters(), "\n".join(self.log_lines()))

    def log_lines(self) -> list[str]:
        text = self.log_file.read_text(errors="replace")
        return server_log.lines_of(secrets.scrub(text, self._hidden))

    def failure(self, what: str, fallback: str = "") -> UserError:
        """One line with the cause. `fallback` is what the client saw, if it saw anything."""
        if fallback and self._is_healthy():  # so it refused one request, and has said why
            return self._error(what, fallback)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_ANSWER_SECONDS)  # its log is whole only when it has ended
        lines = self.log_lines()[self._start_up_lines :]
        cause = server_log.cause(lines, self.process.returncode)
        return self._error(what, cause or fallback or server_log.last_words(lines))

    def _error(self, what: str, cause: str) -> UserError:
        keep(self.log_file)
        cause = " ".join(secrets.scrub(cause, self._hidden).split())
        return UserError(f"{what}: {cause} (log: {self.log_file})")

    def _is_healthy(self) -> bool:
        try:
            with _DIRECT.open(f"{self.url}/health", timeout=_ANSWER_SECONDS):
                return True
        except urllib.error.HTTPError as error:
            return error.code != HTTPStatus.SERVICE_UNAVAILABLE  # its engine has died
        except (OSError, HTTPException):
            return False

    def _request(self, path: str, data: bytes | None = None) -> bytes:
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        try:
            with _DIRECT.open(request) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            raise Refused(refusal(error.read().decode(errors="replace")) or str(error)) from None
        except (OSError, HTTPException) as error:
            raise self.failure(_REQUEST_FAILED, str(error)) from None

    @contextmanager
    def _reporting_refusals(self) -> Iterator[None]:
        try:
            yield
        except Refused as reason:
            raise self.failure(_REQUEST_FAILED, str(reason)) from None


def refusal(body: str) -> str:
    """The reason in the body of an error response."""
    try:
        return json.loads(body)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return body


@contextmanager
def serve(model: str, arguments: Sequence[str], environment: Mapping[str, str]) -> Iterator[Server]:
    """Start a server on the loopback interface, without waiting. Its log outlives a failure."""
    hidden = secrets.among(settings.child_environment(environment), [model, *arguments])
    with _port(server_arguments.check(model, arguments)) as port:
        command = [*VLLM_SERVE, model, *arguments, "--host", HOST, "--port", str(port)]
        with child(command, {**_ENVIRONMENT, **environment}) as (process, log_file):
            yield Server(process, port, log_file, hidden)


@contextmanager
def _port(wanted: int | None) -> Iterator[int]:
    """A free one. Were another program on it, that program would get our requests."""
    if wanted in _ports_in_use:
        raise UserError("--vllm --port fits only one server: leave it out, or use --restart")
    port = None
    while port is None or port in _ports_in_use:
        try:
            with socket.create_server((HOST, wanted or 0)) as probe:
                port = probe.getsockname()[1]
        except OSError as error:
            raise UserError(f"cannot listen on {HOST}: {error.strerror}") from None
    _ports_in_use.add(port)
    try:
        yield port
    finally:
        _ports_in_use.remove(port)
