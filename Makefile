# Each target does its own set-up, all of it inside .venv. Delete that folder to start afresh.
PYTHON ?= python3
NEWEST_VLLM := 0.36.0
OLDEST_VLLM := 0.26.0
# A release is built against the oldest torch that it must load on, with that torch's CUDA toolkit.
DIST_TORCH := 2.11.0
DIST_CUDA := 13.0.2
# auditwheel refuses a wheel that does not meet this tag. With auto it picks the oldest that is met.
DIST_PLATFORM ?= auto

VENV := .venv
OLDEST := $(VENV)/oldest
GAUDI := $(VENV)/gaudi
BUILDER := $(VENV)/builder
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

.PHONY: help demo test lint test-newest test-oldest test-engine test-serving test-rest test-gpu test-gaudi dist audit
.DELETE_ON_ERROR:

help:
	@echo "make demo         serve a small model on the best device and ask about a long document"
	@echo "make test         lint, every test on vLLM $(NEWEST_VLLM), and test-oldest without its slow tests"
	@echo "make test-oldest  the tests that use vLLM, on $(OLDEST_VLLM)"
	@echo "make test-gpu     the tests that need a CUDA device, then compute-sanitizer"
	@echo "make test-gaudi   the real vllm-gaudi engine on the CPU; set PYTHON to one that has vllm-gaudi"
	@echo "make dist         build the sdist and a manylinux wheel for every default GPU, in dist/"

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

# uv builds the wheel from the sdist, so nothing that an earlier build left in the tree gets into it.
dist: $(BUILDER)/.tools
	rm -rf dist build/dist
	KVSLICE_BUILD_CUDA=1 KVSLICE_CUDA_ARCHS= KVSLICE_LINE_INFO=0 \
		CUDA_HOME="$$($(BUILDER)/bin/python -c '$(SITE)')/nvidia/cu$(firstword $(subst ., ,$(DIST_CUDA)))" \
		$(BIN)/uv build --python $(BUILDER) --no-build-isolation --out-dir build/dist
	mkdir dist && cp build/dist/*.tar.gz dist
	@$(MAKE) --no-print-directory audit

# torch loads the three excluded libraries. auditwheel would copy any other that is not the system's
# into the wheel, so it gets no folder to search, and fails instead. It writes the wheel even then,
# so the recipe deletes it.
audit: $(BUILDER)/.tools
	PATH="$(abspath $(BUILDER))/bin:$$PATH" auditwheel repair --plat $(DIST_PLATFORM) --ldpaths '' \
		--exclude libtorch_cpu.so --exclude libtorch_cuda.so --exclude 'libcudart.so.*' \
		--wheel-dir dist build/dist/*.whl || { rm -f dist/*.whl; exit 1; }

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

# The build reads torch's files and never imports it, so torch's several GB of dependencies stay out.
$(BUILDER)/.tools: Makefile | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(BUILDER)
	$(INSTALL) $(BUILDER) --no-deps torch==$(DIST_TORCH)
	$(INSTALL) $(BUILDER) 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==$(DIST_CUDA)' \
		'auditwheel>=6.8.2' patchelf 'setuptools>=77'
	@touch $@
