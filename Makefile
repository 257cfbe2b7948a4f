PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist loadgroup
COMPILE := $(BIN)/python -m compileall -q cli flows tasks training
# The stand-in GPU needs a CUDA build of torch, which it keeps apart from .venv.
CUDA_TORCH := torch==2.14.1
export PATH := $(BIN):$(PATH)

.PHONY: setup demo test quick test-drills test-cuda test-a100 test-h100 stand-in lint constraints

setup: .venv/installed

demo: .venv/installed
	$(BIN)/fournee run demo

test: .venv/installed-dev
	$(PYTEST) -m "not drill" --durations 15

# The manual as it is typed, earlier releases' workspaces, the fault drill and the race with TRL.
test-drills: .venv/installed-dev
	$(PYTEST) -m drill

quick: .venv/installed-dev
	$(PYTEST) -m "not slow"

# The CUDA path on a driver that computes nothing: see docs/stand-in.md.
test-cuda: stand-in
	$(MAKE) --jobs 2 --keep-going --output-sync test-a100 test-h100

test-a100 test-h100: test-%: stand-in
	tests/stand_in/run $* pytest -q -p no:cacheprovider --durations 5 tests/stand_in

stand-in: .stand-in/lib/libcuda.so.1

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/pyright

# Pins what is installed. A local suffix such as +cpu is dropped, so that any build of torch fits.
# soupsieve is left free, as its newest release refuses Debian 12's Python 3.11.2.
constraints: .venv/installed-dev
	$(BIN)/pip list --format freeze --exclude fournee --exclude pip --exclude soupsieve \
		| sed 's/+.*//' > constraints.txt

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

.stand-in/site: | .venv/installed-dev
	mkdir -p .stand-in
	grep -v '^torch==' constraints.txt > .stand-in/constraints.txt
	$(BIN)/pip install -q -c .stand-in/constraints.txt --target $@.draft --upgrade $(CUDA_TORCH)
	mv $@.draft $@

.stand-in/lib/libcuda.so.1: tests/stand_in/driver.c tests/stand_in/build | .stand-in/site
	tests/stand_in/build .stand-in
