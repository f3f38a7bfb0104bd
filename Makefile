# Each target sets up .venv by itself. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
# uv does not see that an editable install of this package needs `editables`.
INSTALL := $(BIN)/uv pip install --compile-bytecode --python $(BIN)/python editables --editable

.PHONY: demo test test-unit test-lowest lint install faults bench

demo: .venv/installed
	$(BIN)/trailcast demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

test-unit: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup tests/unit trailcast

# The unit tests on the lowest allowed version of each runtime dependency, in an environment of its own.
test-lowest: | $(BIN)/uv
	$(BIN)/uv venv --clear --python $(BIN)/python build/lowest
	$(BIN)/uv pip install --python build/lowest --resolution lowest-direct --editable .
	$(BIN)/uv pip install --python build/lowest editables --editable '.[dev]'
	build/lowest/bin/pytest --numprocesses 2 --dist loadgroup tests/unit trailcast

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

faults: .venv/installed-dev
	$(BIN)/python -m tests.faults --faults 200 --seed 1

# DATA=DIR names a directory of real cities; without it they are simulated. BENCH=NAME runs one benchmark.
bench: .venv/installed-dev
	$(INSTALL) '.[dev,bench]'
	$(BIN)/python -m benchmarks $(BENCH) $(if $(DATA),--data "$(DATA)")

.venv/installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) '.[dev]'
	@touch .venv/installed $@

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Trailcast needs Python 3.11 or later: run make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
