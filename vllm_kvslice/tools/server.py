"""A `vllm serve` process of our own: start it, wait for it, read its log, and always stop it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm_kvslice import log, settings
from vllm_kvslice.errors import UserError
from vllm_kvslice.tools.counters import Counters

HOST = "127.0.0.1"

_STOP_SECONDS = 15
_POLL_SECONDS = 0.25
_STARTED = "Application startup complete"
_POLLS_AFTER_START = 40
_ENVIRONMENT = {
    "VLLM_API_KEY": "",  # the server is ours alone
    "VLLM_CONFIGURE_LOGGING": "1",
    "VLLM_LOGGING_LEVEL": "INFO",  # `paths` reads the log
    "VLLM_NO_USAGE_STATS": "1",
    "PYTHONUNBUFFERED": "1",
}
_DECORATION = re.compile(
    r"\x1b\[[0-9;]*m|\(\w+ pid=\d+\)(?:\x1b\[[0-9;]*m)? |\[rank\d+\]: "
    r"|(?:INFO|ERROR) [\d-]+ [\d:]+ \[\S+:\d+\] "  # a warning's traceback is no cause
)
_ERROR = re.compile(r"(?:[\w.]+(?:Error|Exception):|\s+Value error,|[\w. -]+: error:) (.+)")
# These only say that another error came first, or is about to be named.
_ECHO = re.compile(r"See root cause|See stack trace|\d+ validation errors? for")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_ports_given_out: set[int] = set()
_logs_to_keep: set[Path] = set()  # those that an error message has named


@dataclass(frozen=True)
class Paths:
    """Which of the plugin's paths ran, in the words of the server's log."""

    active: str | None
    first_slice: str | None
    notes: tuple[str, ...]

    @classmethod
    def from_log(cls, text: str) -> "Paths":
        said = dict.fromkeys(re.findall(re.escape(log.PREFIX) + r"([^\n\x1b]*)", text))

        def first(start: str) -> str | None:
            return next((line.removeprefix(start) for line in said if line.startswith(start)), None)

        notes = (line for line in said if not line.startswith((log.ACTIVE, log.FIRST_SLICE)))
        return cls(first(log.ACTIVE), first(log.FIRST_SLICE), tuple(notes))

    def lines(self) -> list[str]:
        return [
            f"active on {self.active}" if self.active else "the plugin was not active",
            f"sliced: {self.first_slice}" if self.first_slice else "no prefill was sliced",
            *self.notes,
        ]


class Server:
    """A running process. `serve` makes one."""

    def __init__(self, process: subprocess.Popen[bytes], port: int, log_file: Path) -> None:
        self.process = process
        self.url = f"http://{HOST}:{port}"
        self.log_file = log_file
        self.model_name = ""

    def wait_until_ready(self, show: Callable[[str], object] = lambda line: None) -> None:
        """Block until it answers, passing the newest line of its log to `show` meanwhile."""
        patience = _POLLS_AFTER_START
        while True:
            self.check_start()
            lines = self._log_lines()
            try:
                with _DIRECT.open(f"{self.url}/v1/models", timeout=5) as response:
                    self.model_name = json.load(response)["data"][0]["id"]
                return
            except (OSError, HTTPException) as error:
                patience -= any(_STARTED in line for line in lines)
                if not patience:  # as with --api-key, --uds or TLS among the user's arguments
                    raise self.failure(
                        f"vllm serve does not answer at {self.url}", str(error)
                    ) from None
            show(lines[-1] if lines else "importing vLLM")
            time.sleep(_POLL_SECONDS)

    def check_start(self) -> None:
        if self.process.poll() is not None:
            raise self.failure("vllm serve did not start")

    def post(self, path: str, body: Mapping[str, Any]) -> dict[str, Any]:
        data = json.dumps({"model": self.model_name, **body}).encode()
        return json.loads(self._request(path, data))

    def counters(self) -> Counters:
        return Counters.parse(self._request("/metrics").decode())

    def _request(self, path: str, data: bytes | None = None) -> bytes:
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        try:
            with _DIRECT.open(request) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            reason = refusal(error.read().decode(errors="replace"))
            raise self.failure("a request failed", reason) from None
        except (OSError, HTTPException) as error:
            raise self.failure("a request failed", str(error)) from None

    def paths(self) -> Paths:
        return Paths.from_log(self.log_file.read_text(errors="replace"))

    def failure(self, what: str, fallback: str = "") -> UserError:
        """One line with the first error in the log, which is the cause of any later ones."""
        lines = self._log_lines()
        cause = _first_error(lines) or fallback or next(reversed(lines), "no output")
        _logs_to_keep.add(self.log_file)
        return UserError(f"{what}: {' '.join(cause.split())} (log: {self.log_file})")

    def _log_lines(self) -> list[str]:
        text = _DECORATION.sub("", self.log_file.read_text(errors="replace"))
        return [line for line in text.splitlines() if line.strip()]


def refusal(body: str) -> str:
    """The reason in the body of an error response."""
    try:
        return json.loads(body)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return body


def _first_error(lines: Sequence[str]) -> str | None:
    matches = (_ERROR.match(line) for line in lines if not _ECHO.search(line))
    return next((match[1].split(" [type=")[0] for match in matches if match), None)


@contextmanager
def serve(model: str, arguments: Sequence[str], environment: Mapping[str, str]) -> Iterator[Server]:
    """Start a server on a free loopback port, without waiting. Its log outlives a failure."""
    if find_spec("vllm") is None:
        raise UserError("vLLM is not installed in this environment")
    port = _free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *arguments]
    command += ["--host", HOST, "--port", str(port)]
    with child(command, {**environment, **_ENVIRONMENT}) as (process, log_file):
        yield Server(process, port, log_file)


@contextmanager
def child(
    command: Sequence[str], environment: Mapping[str, str]
) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """Run a program, with its output in a file, in a process group that ends with the block."""
    with tempfile.NamedTemporaryFile(prefix="kvslice-", suffix=".log", delete=False) as output:
        process = subprocess.Popen(
            command,
            env=settings.child_environment(environment),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    log_file = Path(output.name)
    # In its own session it hears nothing of a closed terminal or of `kill`, so we pass them on.
    signals = (signal.SIGTERM, signal.SIGHUP)
    heard = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in heard:
            signal.signal(number, signal.default_int_handler)
        yield process, log_file
    except Exception:
        _logs_to_keep.add(log_file)
        raise
    finally:
        if log_file not in _logs_to_keep:
            log_file.unlink()
        _stop(process)
        for number in heard:
            signal.signal(number, signal.SIG_DFL)


def _free_port() -> int:
    """Never the same one twice: a server that is still starting has not yet taken its port."""
    while True:
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            port = probe.getsockname()[1]
        if port not in _ports_given_out:
            _ports_given_out.add(port)
            return port


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:  # also on a second Ctrl-C
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
