PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: setup demo test lint bench lock

setup: .venv/extras

demo: .venv/base
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest --numprocesses 3

lint: .venv/extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/extras .venv-hyperqueue/ready
	$(BIN)/python benchmarks/run.py --hyperqueue .venv-hyperqueue/bin/python $(BENCH)

# Needs uv. The lock holds for every supported Python.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header pyproject.toml -o requirements.lock

.venv/base: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --constraint requirements.lock --editable .
	touch $@

.venv/extras: .venv/base
	$(BIN)/python $(INSTALL) --requirement requirements.lock
	touch $@

.venv-hyperqueue/ready:
	$(PYTHON) -m venv .venv-hyperqueue
	.venv-hyperqueue/bin/python $(INSTALL) hyperqueue==0.27.0
	touch $@
