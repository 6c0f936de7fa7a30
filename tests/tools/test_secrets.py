"""No secret is printed, however it is spelt and whichever command meets it."""

import json
import re
import shlex
import sys
from contextlib import suppress

import pydantic
import pytest

from vllm_kvslice.cli import main, plan
from vllm_kvslice.tools import secrets
from vllm_kvslice.tools.process import child, keep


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


SECRET = "OPEN sé/'\"\\SESAME"
EXTRA = {"kv_connector": "Store", "kv_connector_extra_config": {"password": SECRET, "port": 123456}}
FLAG = "--kv-transfer-config"


def quotations(flags, value):
    """A secret as argparse, vLLM's log, a shell and our own reports would quote it."""
    return [
        *(" ".join(flags), shlex.join(flags), repr(flags), json.dumps(flags)),
        *(repr(value), json.dumps(repr(value)), repr(json.dumps(json.dumps(value)))),
    ]


@pytest.mark.parametrize(
    "flags",
    [
        [FLAG, json.dumps(EXTRA)],
        [f"{FLAG}={json.dumps(EXTRA, ensure_ascii=False)}"],
        [FLAG, json.dumps(EXTRA).replace("/", r"\/").replace("password", r"p\u0061ssword")],
        [FLAG, json.dumps(EXTRA)[:-3]],
        [f"{FLAG}.kv_connector_extra_config.token", SECRET],
        [f"--kv_transfer_config.credentials.name={SECRET}"],
        [f"{FLAG}.kv_connector_extra_config", json.dumps({"a": [{"apiKey": [SECRET]}]})],
        ["--model-loader-extra-config", json.dumps({"inner": json.dumps(EXTRA)})],
        ["--model-loader-extra-config", json.dumps({"headers": {"X-Mine": SECRET}})],
        ["-cc.secret", SECRET],
        ["--api-key", "another", SECRET],
    ],
)
def test_a_secret_within_a_flag_is_hidden_however_it_is_quoted(flags):
    texts = quotations(flags, EXTRA) if flags[-1].count("{") <= flags[-1].count("}") else flags
    for given in (flags, ["--variant", "a", f"vllm={shlex.join(flags)}"]):
        shown = [secrets.scrub(text, secrets.among({}, given)) for text in texts]
        assert not re.search("OPEN|SESAME", str([shown, secrets.public_arguments(flags)]))
    kept = secrets.scrub(json.dumps(EXTRA), secrets.among({}, flags))
    assert json.loads(kept)["kv_connector_extra_config"]["port"] == 123456


@pytest.mark.parametrize(
    "text",
    [
        "hf-token: OPENSESAME",
        "api_key:\n  - other\n  - OPENSESAME",
        "a: &a OPENSESAME\nkv-transfer-config:\n  kv_connector_extra_config: {password: *a}",
        """model-loader-extra-config: '{"s3_secret_access_key": "OPENSESAME"}'""",
        "kv-transfer-config:\n  private_key: |\n    first line\n    OPENSESAME\n",
        "kv-transfer-config: {store: 'Name=a;AccountKey=OPENSESAME;b=c'}",
        "kv-transfer-config: {store: 'redis://me:OPENSESAME@host'}",
        "hf-token: *OPENSESAME\nbroken: [",
    ],
)
def test_a_secret_in_a_config_file_is_hidden(text, tmp_path):
    (file := tmp_path / "serve.yaml").write_text(f"served-model-name: harbour\n{text}")
    found = secrets.among({}, ["--config", str(file)])
    assert secrets.scrub("'OPENSESAME' harbour", found) == "'(hidden)' harbour"


def test_a_variants_variable_is_hidden_whole():
    assert secrets.scrub(SECRET, secrets.among({}, ["a", f"HF_TOKEN={SECRET}"])) == secrets.HIDDEN


def test_a_short_secret_is_hidden_after_its_name_and_a_shortened_one_whole():
    found = secrets.among({}, [FLAG, '{"db_pwd": "abc", "pin": 1234}', "--api-key", "k1", "k2"])
    text = "{'db_pwd': 'abc', 'pin': 1234, 'api_key': ['k1', 'k2']} abc 1234"
    assert secrets.scrub(text, found) == (
        "{'db_pwd': '(hidden)', 'pin': (hidden), 'api_key': ['(hidden)', '(hidden)']} abc 1234"
    )
    with pytest.raises(pydantic.ValidationError, match="SESAME") as raised:
        pydantic.TypeAdapter(int).validate_python({"token": "OPEN" * 20 + "SESAME"})
    assert "SESAME" not in secrets.scrub(str(raised.value), found)


def test_flags_without_a_secret_are_shown_whole():
    extra = {"key_prefix": "kvslice", "auth_type": "default", "use_token": True, "eos_token_id": 1}
    flags = ["--long-prefill-token-threshold", "8K", "--return-tokens-as-token-ids", "-tp", "2"]
    flags += [FLAG, json.dumps(extra), "--speculative-config.num_speculative_tokens=3"]
    assert secrets.public_arguments(flags) == flags and not secrets.among({}, flags)


def test_a_kept_log_holds_no_secret_from_json_or_a_config_file(tmp_path):
    (file := tmp_path / "serve.yaml").write_text("kv-events-config: {token: FROM_THE_FILE}")
    command = ["sh", "-c", 'printf "%s " "$0" "$@"; cat "$4"', repr(EXTRA), FLAG, json.dumps(EXTRA)]
    with child([*command, "--config", str(file)], {}) as (process, log_file):
        process.wait()
        keep(log_file)
    kept = log_file.read_text()
    log_file.unlink()
    assert kept.count(secrets.HIDDEN) == 3 and not re.search("SESAME|FROM_THE_FILE", kept)
