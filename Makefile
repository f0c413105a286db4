PYTHON ?= $(shell for name in python3.14 python3.13 python3.12 python3.11 python3; do $$name -c '' 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin
GPU_EXTRA := $(if $(shell command -v nvidia-smi),[cuda])

# The tests start hundreds of processes, and without cached byte code each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint

install: .venv/installed

demo: .venv/installed
	$(BIN)/python -m benchmarks.demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile $(TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(GPU_EXTRA)'
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[cuda,dev]'
	touch $@
