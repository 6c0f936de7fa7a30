"""No secret is printed, however it is spelt and whichever command meets it."""

import json
import sys
from contextlib import suppress

import pytest

from vllm_kvslice.cli import main, plan
from vllm_kvslice.tools import secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:a/b@host/m", "https://(hidden)@host/m"),
        ("https://me:a@b@host/m", "https://(hidden)@host/m"),
        ("https://me:a?b@host/m", "https://(hidden)"),
        ("'https://host/?sig=X'.", "'https://host/?(hidden)'."),
        ("https://host/m?X", "https://host/m?(hidden)"),
        ("https://host/m#token=X", "https://host/m#(hidden)"),
        ("https://host/m?to=a@b&sig=X", "https://(hidden)"),
        ("https:/me:pw@host/m", "https:/(hidden)@host/m"),
        ("with url: /m/?sig=X (refused)", "with url: /m/?(hidden) (refused)"),
        (
            "vllm: error: unrecognized arguments: --hf-tkn X --a=-Y -1 -x",
            "vllm: error: unrecognized arguments: --hf-tkn (hidden) --a=(hidden) (hidden) -x",
        ),
        (
            "vllm: error: ambiguous option: --hf=X could match --hf-token",
            "vllm: error: ambiguous option: --hf=(hidden) could match --hf-token",
        ),
        *((plain, plain) for plain in ("http://127.0.0.1:80/v1", "Why? 8x1-2K@4K", "a:/b")),
    ],
)
def test_what_is_hidden(text, shown):
    assert secrets.scrub(text) == secrets.scrub(shown) == shown


def test_json_stays_json_and_keeps_its_numbers():
    flags = ["--hf-tok", 'a"b\\cdef', "--long-prefill-token-threshold", "131072"]
    text = json.dumps([*flags, 131072, 'see "http://host/?sig=X"'])
    assert json.loads(secrets.scrub(text, secrets.among({}, flags))) == [
        *("--hf-tok", "(hidden)", "--long-prefill-token-threshold", "131072", 131072),
        'see "http://host/?(hidden)"',
    ]


URL = "https://me:PASS WORD@host/m/?sig=SIGNATURE"


@pytest.mark.parametrize(
    "words",
    [
        ["plan", "--model", URL],
        ["plan", "--query", URL],
        ["explain", "model", "--hf-tokn", "PASS"],
        ["bench", "serve", "model", "--trace", URL],
        ["eval", "model", "--data", URL],
    ],
)
def test_no_command_quotes_a_secret(capsys, words):
    with suppress(SystemExit):
        main(words)
    shown = "".join(capsys.readouterr())
    assert secrets.HIDDEN in shown
    assert not any(secret in shown for secret in ("PASS", "WORD", "SIGNATURE"))


def test_nor_does_a_library_or_a_crash(capsys, monkeypatch):
    def run(args):
        print(args.model), print("signed with sig=SIGNATURE", file=sys.stderr)
        raise KeyError(args.model)

    monkeypatch.setattr(plan, "run", run)
    assert main(["plan", "--model", URL]) == 1
    shown = "".join(capsys.readouterr())
    assert "KeyError" in shown and "PASS" not in shown and "SIGNATURE" not in shown
