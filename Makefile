# Each target sets up what it needs in .venv. PYTHON chooses the interpreter, and ROWS the benchmark rows.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test test-fast lint bench services fuzz docs wheel-check constraints

demo: .venv/has-demo
	$(BIN)/python examples/demo.py

test: lint
	for script in scripts/install-*.sh; do bash $$script || exit 1; done
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n auto --dist worksteal

test-fast: .venv/has-test
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n auto --dist worksteal -m 'not slow and not service'

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/has-bench
	bash scripts/install-r.sh
	bash scripts/install-java.sh
	$(BIN)/python -m compileall -q src
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ROWS)

services: .venv/has-test
	bash scripts/install-java.sh
	$(BIN)/python -m services

fuzz: .venv/has-test
	$(BIN)/python -m fuzz $(FUZZ)

docs: .venv/has-test
	$(BIN)/python -m scripts.reference

wheel-check:
	sh scripts/check-wheel.sh $(PYTHON)

constraints:
	sh scripts/write-constraints.sh $(PYTHON)

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --build-constraint constraints.txt --editable '.[$*]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
