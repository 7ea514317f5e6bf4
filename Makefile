PYTHON ?= python3
BIN := .venv/bin

# The tests start hundreds of Pythons. Each module is compiled when it is first used, and only then.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test lint compile-torch test-system test-slow test-gpu bench

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

demo: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" examples/demo.sh

test: setup
	$(MAKE) --jobs 2 lint compile-torch
	$(BIN)/pytest --numprocesses 4 --dist worksteal -m "not alone"
	$(BIN)/pytest -m alone

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Once, beside the linters, instead of in every worker at the same time.
compile-torch: setup
	$(BIN)/python -c "import lightning, torch._dynamo, torch.distributed.fsdp, transformers.trainer"

test-system: setup
	$(BIN)/pytest tests/system

test-slow: setup
	$(BIN)/pytest tests/slow

test-gpu: setup
	$(BIN)/pytest tests/gpu

bench: setup
	$(BIN)/python -m tests.bench
