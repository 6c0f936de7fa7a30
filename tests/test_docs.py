import re

import pytest

from scripts import tradeoff_plot
from tests.processes import ROOT, run_python
from vllm_kvslice import backends, formats
from vllm_kvslice.cli import main

MANUAL = sorted(ROOT.glob("docs/*.md"))
GUIDES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "configs/README.md")
PAGES = [*(ROOT / name for name in GUIDES), *MANUAL]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert not [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme]


def test_the_readmes_figures_are_the_manuals():
    readme = tradeoff_plot.table("../README.md", "Server")
    manual = tradeoff_plot.table("speed.md", "Workload")
    servers = {
        "Stock, fp8 cache": "vLLM's fp8",
        "Exact: VLLM_KVSLICE_FAST=1": "16 bits",
        "kvslice_int8": "kvslice_int8",
        "kvslice_int4": "kvslice_int4",
    }
    workloads = {
        "RAG": "rag",
        "Chat": "chat",
        "Coding agents": "agents",
        "One system prompt": "system-prompt",
    }
    for server, cache in servers.items():
        for column, workload in workloads.items():
            assert readme[server][column] == manual[workload][cache]


def test_the_plot_finds_its_figures():
    points = tradeoff_plot.points()
    assert len(points) == 6 and all(len(speeds) >= 2 for _, speeds in points.values())


def speculates_with(*methods):
    return lambda flags: flags.get("speculative_config", {}).get("method") in methods


# For each row of docs/support.md, this says whether an engine's arguments use that feature.
FEATURES = {
    "Tensor parallelism": lambda flags: "tensor_parallel_size" in flags,
    "Pipeline parallelism": lambda flags: "pipeline_parallel_size" in flags,
    "Speculation with n-grams or a draft model": speculates_with("ngram", "draft_model"),
    "MTP": speculates_with("mtp"),
    "EAGLE": speculates_with("eagle"),
    "LoRA": lambda flags: "enable_lora" in flags,
    "Sleep mode": lambda flags: "enable_sleep_mode" in flags,
    "Offloading to CPU memory": lambda flags: "kv_offloading_size" in flags,
}


@pytest.mark.vllm
@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_is_listed_as_tested_on_a_gpu_only_if_an_engine_runs_it(feature):
    from tests.gpu.runs import RUNS, STOCK

    if backends.vllm_release() != backends.NEWEST_VLLM:
        pytest.skip("the table is for the newest vLLM")
    engines = [flags for _, variables, flags in RUNS.values() if variables is not STOCK]
    caches = {flags.get("kv_cache_dtype") for flags in filter(FEATURES[feature], engines)}
    columns = {cache if cache in formats.COMPACT else "16 bits or fp8" for cache in caches}
    row = tradeoff_plot.table("support.md", "Feature")[feature]
    assert {column for column, state in row.items() if state == "GPU"} == columns


def test_the_help_has_what_the_manual_leaves_to_it(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "serve", "--help"])
    text = capsys.readouterr().out
    assert "system-prompt  160 requests on one prefix of 6,144 tokens (output: 100 to 200)" in text
    assert "hash_ids" in text and "proxy_server_request" in text
    for name in tradeoff_plot.table("speed.md", "Workload"):
        assert name.partition(",")[0] in tradeoff_plot.MARKERS or f"\n  {name} " in text


def test_the_apis_examples_run():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    report = "print(list(out.shape), bool(out.isfinite().all()))\n"
    output = run_python(["-c", "".join(example + report for example in examples)], {})
    assert output.splitlines() == ["[2, 8, 64] True", "[1, 8, 64] True", "[1, 8, 100, 64] True"]
