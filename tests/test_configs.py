"""Every file in configs/, read by the tool that it is for."""

import json
import subprocess

import pytest
import yaml

from tests.processes import CPU, ROOT, run_python
from vllm_kvslice import settings

CONFIGS = ROOT / "configs"
SLICES = {"cpu": True, "cuda": False, "gaudi-bf16": True, "gaudi-fp8": True, "gaudi-128k": True}
EVALUATIONS = ["cpu", "long-context", "reference", "server"]

PARSE_SERVE = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser, command = FlexibleArgumentParser(), ServeSubcommand()
command.subparser_init(parser.add_subparsers(dest="subparser"))
parsed = [parser.parse_args(["serve", "--config", path]) for path in sys.argv[1:]]
for args in parsed:
    command.validate(args)
print(json.dumps([vars(args) for args in parsed], default=str))
"""


def test_no_file_goes_untested_or_unlisted():
    expected = {f"serve/{name}.{kind}" for name in SLICES for kind in ("env", "yaml")}
    expected |= {f"eval/{name}.yaml" for name in EVALUATIONS}
    assert {str(path.relative_to(CONFIGS)) for path in CONFIGS.glob("*/*")} == expected
    readme = (CONFIGS / "README.md").read_text()
    assert all(f"| `{name}` |" in readme for name in [*SLICES, *EVALUATIONS])


@pytest.mark.parametrize("name", SLICES)
def test_env_file(name):
    command = ["sh", "-ac", '. "$0"; env', CONFIGS / f"serve/{name}.env"]
    lines = subprocess.check_output(command, env={}, text=True).splitlines()
    environment = dict(line.split("=", 1) for line in lines)
    assert {key for key in environment if key.startswith("VLLM_")} <= set(settings.VARIABLES)
    chosen = settings.load(environment)
    assert chosen.cpu == (name == "cpu")
    assert chosen.slicing(8192).enabled == SLICES[name]


@pytest.mark.vllm
def test_serve_configs():
    paths = [CONFIGS / f"serve/{name}.yaml" for name in SLICES]
    parsed = json.loads(run_python(["-c", PARSE_SERVE, *paths], CPU).splitlines()[-1])
    for path, args in zip(paths, parsed, strict=True):
        for key, value in yaml.safe_load(path.read_text()).items():
            assert args[key.replace("-", "_")] == value, path


@pytest.fixture(scope="module")
def known_tasks():
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=ROOT / "vllm_kvslice/evaluation/tasks").all_tasks


@pytest.mark.parametrize("name", EVALUATIONS)
def test_eval_config(name, known_tasks):
    from lm_eval.config.evaluate_config import EvaluatorConfig

    config = EvaluatorConfig.from_config(CONFIGS / f"eval/{name}.yaml")
    assert config.model in ("vllm", "local-completions")
    assert set(config.tasks) <= set(known_tasks)
    if any(task.startswith("kvslice_") for task in config.tasks):
        assert (ROOT / config.include_path / "retrieval.yaml").is_file()
