PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: install model demo lint test

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

model: install
	$(BIN)/python -c "from draftline.configs import ModelConfig; from draftline.models.checkpoint import Checkpoint; \
	Checkpoint.open(ModelConfig(name='$(MODEL)'), weights=True)"

demo: install
	$(BIN)/draftline run configs/demo.yaml

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint model
	$(BIN)/pytest $(PYTEST_ARGS)
