PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
COMPILED := $(wildcard $(addprefix src/supple/,core/*.py policy/*.py sim/*.py formats/*.py formats/logs/*.py))

.PHONY: setup bytecode demo test test-hosts lint bench bench-nodes bench-replay bench-policies lock

setup: .venv/compiled bytecode

# An editable install compiles nothing, and where Python may not write bytecode, every command would.
bytecode: .venv/base
	@$(BIN)/python -m compileall -q src

demo: bytecode
	$(BIN)/python examples/demo.py

test: lint setup
	$(BIN)/pytest --numprocesses 3 -m 'not hosts'
	SUPPLE_COMPILED=0 $(BIN)/pytest --numprocesses 2 $(addprefix tests/test_,core_properties.py policy.py adaptive.py terms.py replay.py)

test-hosts: setup
	$(BIN)/pytest --numprocesses 4 -m hosts

lint: .venv/extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: bench-replay bench-policies bench-nodes .venv-hyperqueue/ready
	$(BIN)/python benchmarks/run.py --hyperqueue .venv-hyperqueue/bin/python $(BENCH)

bench-nodes: setup .venv-hyperqueue/ready
	$(BIN)/python benchmarks/nodes.py --hyperqueue .venv-hyperqueue/bin/python $(NODES)

bench-replay: setup
	$(BIN)/python benchmarks/replay.py $(REPLAY)

bench-policies: setup
	$(BIN)/python benchmarks/policies.py $(POLICIES)
	$(BIN)/python benchmarks/passes.py
	$(BIN)/python benchmarks/truth.py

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

.venv/compiled: .venv/extras setup.py src/supple/compiled.py $(COMPILED)
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

.venv-hyperqueue/ready:
	$(PYTHON) -m venv .venv-hyperqueue
	.venv-hyperqueue/bin/python $(INSTALL) hyperqueue==0.27.0
	touch $@
