"""This module starts a `vllm serve` process, sends it requests, and reports why it failed."""

import asyncio
import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from signal import strsignal
from typing import Any

import aiohttp

from vllm_kvslice import settings
from vllm_kvslice.errors import UserError
from vllm_kvslice.servers import server_arguments, server_log
from vllm_kvslice.servers.counters import Counters
from vllm_kvslice.servers.paths import Paths
from vllm_kvslice.servers.server_arguments import HOST, VLLM_SERVE
from vllm_kvslice.tools import interrupts, secrets
from vllm_kvslice.tools.process import child, keep

_POLL_SECONDS = 0.25
_ANSWER_SECONDS = 5
_STARTED = "Application startup complete"
_REQUEST_FAILED = "a request to vllm serve failed"
_POLLS_AFTER_START = 40
_ENVIRONMENT = {
    "VLLM_API_KEY": "",  # Only this command uses the server.
    "VLLM_CONFIGURE_LOGGING": "1",
    "VLLM_LOGGING_LEVEL": "INFO",  # Reports quote the plugin's log lines.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_RUST_FRONTEND": "0",  # That front end does not serve the plugin's metrics.
    "PYTHONFAULTHANDLER": "1",  # A process that crashes then names the signal in the log.
    "PYTHONUNBUFFERED": "1",
}
_UNREACHABLE = (aiohttp.ClientError, asyncio.TimeoutError)
_ports_in_use: set[int] = set()  # A server that is still starting has not yet bound its port.


class Refused(Exception):
    """The server answered with an error. Its reason may quote the request."""


class Server:
    """`serve` starts this process. Its log and errors never show the secrets in `hidden`."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        port: int,
        log_file: Path,
        hidden: secrets.Secrets = frozenset(),
    ) -> None:
        self.process = process
        self.url = f"http://{HOST}:{port}"
        self.log_file = log_file
        self.model_name = ""
        self.max_model_len: int | None = None
        self._hidden = hidden
        self._start_up_lines = 0

    def wait_until_ready(self, show: Callable[[str], object] = lambda line: None) -> None:
        """Block until the server answers, and meanwhile pass its newest log line to `show`."""
        polls_left = _POLLS_AFTER_START
        while True:
            self.check_start()
            lines = self.log_lines()
            try:
                status, body = _fetch(f"{self.url}/v1/models", seconds=_ANSWER_SECONDS)
                if status == HTTPStatus.OK:
                    model = json.loads(body)["data"][0]
                    self.model_name, self.max_model_len = model["id"], model.get("max_model_len")
                    self._start_up_lines = len(lines)
                    return
                seen = f"status {status}"
            except _UNREACHABLE as error:
                seen = str(error) or "no answer"
            polls_left -= any(_STARTED in line for line in lines)
            if not polls_left:  # This happens with an API key or TLS, for example.
                raise self._error(f"vllm serve does not answer at {self.url}", seen)
            show(lines[-1] if lines else "importing vLLM")
            time.sleep(_POLL_SECONDS)

    def check_start(self) -> None:
        if self.process.poll() is not None:
            raise self.failure("vllm serve did not start")

    def post(self, path: str, body: Mapping[str, Any], is_private: bool = False) -> dict[str, Any]:
        """Send a request. If it is private, a refusal raises `Refused` and is not reported."""
        data = json.dumps({"model": self.model_name, **body}).encode()
        return json.loads(self._request(path, data, is_private))

    def counters(self) -> Counters:
        return Counters.parse(self._request("/metrics").decode())

    def paths(self) -> Paths:
        return Paths.from_counters(self.counters(), "\n".join(self.log_lines()))

    def log_lines(self) -> list[str]:
        text = self.log_file.read_text(errors="replace")
        return server_log.lines_of(secrets.scrub(text, self._hidden))

    def failure(self, what: str, seen: str = "") -> UserError:
        """Return an error that says `what` failed, and quotes the log's end if the server is down.

        `seen` is the error that the client saw, if any.
        """
        if seen and self._is_healthy():  # The server is up, and has only refused this request.
            return self._error(what, seen)
        with suppress(subprocess.TimeoutExpired):
            # The log is complete only once the process has ended.
            self.process.wait(_ANSWER_SECONDS)
        cause, status = seen, self.process.returncode
        if status is not None:
            cause = f"it ended with status {status}" if status >= 0 else str(strsignal(-status))
        return self._error(what, cause, server_log.end_of(self.log_lines()[self._start_up_lines :]))

    def _error(self, what: str, cause: str, log: Sequence[str] = ()) -> UserError:
        keep(self.log_file)
        cause = " ".join(secrets.scrub(cause, self._hidden).split())
        return UserError("\n  ".join([f"{what}: {cause} (log: {self.log_file})", *log]))

    def _is_healthy(self) -> bool:
        try:
            status, _ = _fetch(f"{self.url}/health", seconds=_ANSWER_SECONDS)
        except _UNREACHABLE:
            return False
        return status != HTTPStatus.SERVICE_UNAVAILABLE  # That status means that its engine died.

    def _request(self, path: str, data: bytes | None = None, is_private: bool = False) -> bytes:
        try:
            status, body = _fetch(self.url + path, data)
        except _UNREACHABLE as error:
            raise self.failure(_REQUEST_FAILED, str(error) or "no answer") from None
        if status != HTTPStatus.OK:
            reason = refusal(body.decode(errors="replace")) or f"status {status}"
            raise Refused(reason) if is_private else self.failure(_REQUEST_FAILED, reason)
        return body


def session(seconds: float | None = None) -> aiohttp.ClientSession:
    """Return an HTTP client for our servers, which ignores the environment's proxies."""
    return aiohttp.ClientSession(
        # The server may close an idle connection just as it is used again.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(seconds),
        read_bufsize=2**24,  # An event is one line, and may hold a whole completion.
    )


def _fetch(url: str, data: bytes | None = None, seconds: float | None = None) -> tuple[int, bytes]:
    async def fetch() -> tuple[int, bytes]:
        method = "GET" if data is None else "POST"
        async with session(seconds) as client, client.request(method, url, data=data) as response:
            return response.status, await response.read()

    return interrupts.run_async(fetch)


def refusal(body: str) -> str:
    """Return the reason in the body of an error response."""
    try:
        return json.loads(body)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return body


@contextmanager
def serve(model: str, arguments: Sequence[str], environment: Mapping[str, str]) -> Iterator[Server]:
    """Start a server on the loopback interface, without waiting. A failure keeps its log."""
    hidden = secrets.among(settings.child_environment(environment), [model, *arguments])
    with _port(server_arguments.check(model, arguments)) as port:
        command = [*VLLM_SERVE, model, *arguments, "--host", HOST, "--port", str(port)]
        with child(command, {**_ENVIRONMENT, **environment}) as (process, log_file):
            yield Server(process, port, log_file, hidden)


@contextmanager
def _port(wanted: int | None) -> Iterator[int]:
    """Reserve a port that is free, so that no other program receives our requests."""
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
