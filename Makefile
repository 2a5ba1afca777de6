PYTHON ?= python3
BIN := .venv/bin
VLLM_PYTHON := .venv-vllm/bin/python
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
PYTEST := -m pytest --numprocesses 2 --dist loadgroup $(PYTEST_ARGS)

.PHONY: install install-vllm model kernels demo lint test test-vllm test-models gpu-check

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -qq -j0 .venv/lib || true  # on every core, unlike pip; a few templates are not Python
	touch $@

install-vllm: .venv-vllm/.installed

# vLLM pins older libraries than .venv holds, so it gets an environment of its own that borrows the rest from .venv.
.venv-vllm/.installed: .venv/.installed constraints-vllm.txt
	test -x $(VLLM_PYTHON) || $(BIN)/python -m venv --without-pip .venv-vllm
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$($(VLLM_PYTHON) $(SITE_PACKAGES))/borrowed.pth"
	$(VLLM_PYTHON) -m pip install --quiet --no-deps --no-compile --requirement constraints-vllm.txt
	touch $@

model: install
	$(BIN)/python -c "from draftline.configs import ModelConfig; from draftline.models.checkpoint import Checkpoint; \
	Checkpoint.open(ModelConfig(name='$(MODEL)'), weights=True)"

# Loading a model compiles the CPU kernels. Done first, it is done once and not by each test process.
kernels: model
	$(BIN)/python -c "import draftline; draftline.LLM('$(MODEL)', engine={'device': 'cpu'})"

demo: install
	$(BIN)/draftline run configs/demo.yaml

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint kernels
	$(BIN)/python $(PYTEST) --ignore tests/real_models

# Models above 400M: about 13 GB to download, and 16 GB of memory.
test-models: kernels
	$(BIN)/python -m pytest $(PYTEST_ARGS) tests/real_models

# Checks and times the GPU path, with no Ray or network, and writes out/gpu-check.json.
gpu-check: install
	$(BIN)/python benchmarks/gpu.py

# The install compiles nothing, so let the first import cache its bytecode for the many processes that follow.
test-vllm: export PYTHONDONTWRITEBYTECODE :=
# Its numba is another version, and the two would keep replacing each other's kernels.
test-vllm: export NUMBA_CACHE_DIR := $(CURDIR)/.venv-vllm/numba
test-vllm: install-vllm model
	$(VLLM_PYTHON) -c "import vllm"
	$(VLLM_PYTHON) $(PYTEST) tests/conformance tests/models/test_tokenizer.py tests/models/test_checkpoint.py \
		tests/prompts/test_reply_parts.py tests/prompts/test_forced_calls.py tests/prompts/test_reply_checks.py
