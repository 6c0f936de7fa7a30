# Each target does its own set-up, all of it inside .venv. Delete that folder to start afresh.
PYTHON ?= python3
NEWEST_VLLM := 0.36.0
OLDEST_VLLM := 0.26.0

VENV := .venv
OLDEST := $(VENV)/oldest
GAUDI := $(VENV)/gaudi
ON_OLDEST := vllm
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python
# The build reads the installed torch's headers.
EDITABLE := --no-build-isolation --editable
SOURCES := pyproject.toml setup.py $(wildcard csrc/* csrc/*/* csrc/*/*/*)

# On Gaudi, Intel's torch and vllm-gaudi must not be replaced: .venv borrows them from $(PYTHON).
SITE := import sysconfig; print(sysconfig.get_path("purelib"))
GAUDI_SITE := $(shell $(PYTHON) -c 'import importlib.util as u, sys; \
	u.find_spec("vllm_gaudi") or sys.exit(); $(SITE)')

NOT_ON_GAUDI = $(if $(GAUDI_SITE),$(error The tests use vLLM's PyPI wheel: delete .venv and set PYTHON to one without vllm-gaudi))

# Without cached bytecode every process takes three times as long to import vLLM.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test lint test-newest test-oldest test-engine test-serving test-rest test-gpu test-gaudi
.DELETE_ON_ERROR:

help:
	@echo "make demo         serve a small model on the best device and ask about a long document"
	@echo "make test         lint, every test on vLLM $(NEWEST_VLLM), and test-oldest without its slow tests"
	@echo "make test-oldest  the tests that use vLLM, on $(OLDEST_VLLM)"
	@echo "make test-gpu     the tests that need a CUDA device, then compute-sanitizer"
	@echo "make test-gaudi   the real vllm-gaudi engine on the CPU; set PYTHON to one that has vllm-gaudi"

demo: $(VENV)/.plugin
	@$(BIN)/kvslice demo

# Most of the time goes into importing vLLM, on one core, so two parts run at a time, longest first.
# Each gets one OpenMP thread, since threads that wait for a busy core slow them down.
test:
	@$(MAKE) --no-print-directory --jobs=2 lint $(OLDEST)/.plugin
	@OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE \
		PYTHONPATH="$(CURDIR)/tests/startup$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(MAKE) --no-print-directory --jobs=2 ON_OLDEST='vllm and not slow' \
		test-engine-held test-rest-held test-serving-held test-oldest-held

# The target's output comes in one piece, when it ends.
%-held:
	@$(MAKE) $* > $(VENV)/$*.log 2>&1; status=$$?; echo; cat $(VENV)/$*.log; exit $$status

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	find csrc -type f -exec $(BIN)/clang-format --dry-run --Werror {} +
	$(BIN)/mypy

test-newest: $(VENV)/.tools
	$(BIN)/pytest

# These three are test-newest in parts.
test-engine: $(VENV)/.tools
	$(BIN)/pytest tests/backends/cpu

test-serving: $(VENV)/.tools
	$(BIN)/pytest tests/cli/test_serving.py

test-rest: $(VENV)/.tools
	$(BIN)/pytest --ignore tests/backends/cpu --ignore tests/cli/test_serving.py

# Releases that share a cache overwrite each other's model info, and each miss imports vLLM again.
test-oldest: $(OLDEST)/.plugin
	VLLM_CACHE_ROOT="$(CURDIR)/$(OLDEST)/cache" $(OLDEST)/bin/pytest -m '$(ON_OLDEST)'

test-gpu: $(VENV)/.tools
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("no CUDA device")'
	$(BIN)/pytest -m gpu
	PATH="$(CURDIR)/$(BIN):$$PATH" tests/gpu/sanitize.sh

# These tests get an environment of their own, because .venv may hold another release of vLLM.
test-gaudi:
	$(if $(GAUDI_SITE),,$(error $(PYTHON) has no vllm-gaudi: set PYTHON to one that has it))
	@KVSLICE_BUILD_CUDA=0 $(MAKE) --no-print-directory VENV=$(GAUDI) $(GAUDI)/.plugin
	$(GAUDI)/bin/uv pip install --quiet --python $(GAUDI) pytest
	$(GAUDI)/bin/pytest -p no:vllm_gaudi_compat -m gaudi tests/backends/hpu tests/slicing

$(BIN)/uv:
	$(PYTHON) -m venv $(if $(GAUDI_SITE),--system-site-packages) $(VENV)
	$(BIN)/python -m pip install --quiet --ignore-installed uv

$(VENV)/.vllm: Makefile | $(BIN)/uv
ifeq ($(GAUDI_SITE),)
	@echo "Installing vLLM $(NEWEST_VLLM): a download of several GB, the first time only"
	$(INSTALL) $(VENV) vllm==$(NEWEST_VLLM) 'setuptools>=77'
else
	echo 'import site; site.addsitedir("$(GAUDI_SITE)")' > "$$($(BIN)/python -c '$(SITE)')/gaudi.pth"
	$(INSTALL) $(VENV) 'setuptools>=77'
endif
	@touch $@

$(VENV)/.plugin: $(VENV)/.vllm $(SOURCES)
	@echo "Installing the plugin: a few minutes where there is a CUDA compiler"
	$(INSTALL) $(VENV) --reinstall-package vllm-kvslice $(EDITABLE) .
	@touch $@

# Naming vLLM again keeps the tools from moving anything that it depends on.
$(VENV)/.tools: $(VENV)/.plugin
	$(NOT_ON_GAUDI)
	$(INSTALL) $(VENV) --requirements pyproject.toml --extra test --extra eval vllm==$(NEWEST_VLLM)
	@touch $@

$(OLDEST)/.vllm: $(VENV)/.vllm pyproject.toml
	$(NOT_ON_GAUDI)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(OLDEST)
	$(INSTALL) $(OLDEST) --requirements pyproject.toml --extra test vllm==$(OLDEST_VLLM)
	@touch $@

# It compiles nothing: the binary that .venv built into the tree must load here too.
$(OLDEST)/.plugin: $(OLDEST)/.vllm $(VENV)/.tools
	KVSLICE_BUILD_CUDA=0 $(INSTALL) $(OLDEST) --reinstall-package vllm-kvslice $(EDITABLE) .
	@touch $@
