PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist loadgroup
COMPILE := $(BIN)/python -m compileall -q cli flows tasks training
export PATH := $(BIN):$(PATH)

.PHONY: setup demo test quick lint constraints

setup: .venv/installed

demo: .venv/installed
	$(BIN)/fournee run demo

test: .venv/installed-dev
	$(PYTEST) --durations 15

quick: .venv/installed-dev
	$(PYTEST) -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/pyright

# Pins what is installed. A local suffix such as +cpu is dropped, so that any build of torch fits.
constraints: .venv/installed-dev
	$(BIN)/pip list --format freeze --exclude fournee --exclude pip | sed 's/+.*//' > constraints.txt

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	$(COMPILE)
	$(BIN)/fournee init .
	touch $@

.venv/installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev,quantize,harness,molecules,serve,wandb]"
	$(COMPILE)
	touch $@ .venv/installed
