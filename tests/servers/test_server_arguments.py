import pytest

from vllm_kvslice import log
from vllm_kvslice.errors import UserError
from vllm_kvslice.servers.server_arguments import check, values

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(
    ("arguments", "port"),
    [
        ("--pooler-config {} -pp 2 --host=127.0.0.1", None),
        ("--port 0", None),
        ("--port 8123", 8123),
        ("--port 1 --por=8123", 8123),
    ],
)
def test_the_port_that_was_asked_for(arguments, port):
    assert check("owner/model", arguments.split()) == port


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--host 0.0.0.0", "--host 0.0.0.0 is refused"),
        ("--hos=::", "--host :: is refused"),
        ("--port 70000", "not a number from 0 to 65535"),
        ("--port", "not a number from 0 to 65535"),
        ("--uds socket", "--uds is refused"),
        ("--api_key=abc", "--api-key is refused"),
    ],
)
def test_an_address_that_we_would_not_use_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        check("model", arguments.split())


@pytest.mark.parametrize(
    ("text", "warned"), [("host: 127.0.0.1", 0), ("host: 0.0.0.0", 1), ("port: 8000", 1)]
)
def test_an_address_in_a_config_file_is_not_overridden_silently(
    text, warned, tmp_path, monkeypatch
):
    monkeypatch.setattr(log, "warning_once", (warnings := []).append)
    (tmp_path / "serve.yaml").write_text(text)
    check("model", ["--config", str(tmp_path / "serve.yaml")])
    assert len(warnings) == warned


def test_flags_are_read_as_vllm_reads_them_and_in_silence(tmp_path, capfd):
    (config := tmp_path / "serve.yaml").write_text("max_model_len: 1\nheadless: false")
    words = f"--max-model-len 2 -cc.mode 0 --max_model_len=3 --config {config} --max-model-l -1"
    assert values(words.split(), "--max-model-len") == ["1", "2", "3", "-1"]
    assert values(words.split(), "--max-model-len", in_config=False) == ["2", "3", "-1"]
    assert check("model", [*words.split(), "--port", "0", "--port", "0"]) is None
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("serve.yaml", "api-key: abc", "--api-key is refused"),
        ("serve.yaml", "a: [", "cannot read its flags.*\n.*line 1"),
        ("serve.json", "{}", "cannot read its flags.*yaml"),
    ],
)
def test_a_config_file_that_could_not_work_is_refused(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=f"(?s){message}"):
        check("model", ["--config", str(tmp_path / name)])


def test_a_model_is_a_folder_or_could_be_fetched(tmp_path):
    for model in (str(tmp_path), "gpt2", "Qwen/Qwen3-0.6B", "a/b-GGUF:Q4_0", "s3://bucket/a/b"):
        check(model, [])
    for model in (str(tmp_path / "missing"), "./missing", "~/missing", "a/b/c", "missing/", ""):
        with pytest.raises(UserError, match="there is no model folder"):
            check(model, [])
