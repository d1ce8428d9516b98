PYTHON ?= python3
# pylcm, one of the benchmarks' peers, needs Python 3.12 or later.
NEWER_PYTHON ?= python3.12
BIN := .venv/bin
OUT ?= results/benchmarks
NOTEBOOKS ?= docs/tutorials/*.ipynb
PAGES ?= README.md $(wildcard docs/*.md docs/*/*.md) $(NOTEBOOKS)
CPP := $(wildcard irlnx/kernels/native/src/*)

.PHONY: demo test test-all lint docs notebooks outputs peers benchmarks gpu-check

demo: .venv/installed
	$(BIN)/irlnx run configs/quickstart.toml --out results/quickstart --overwrite

test: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

test-all: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal --slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/clang-tidy --quiet $(filter %.cpp,$(CPP)) -- -std=c++17 -march=native -Wall -Wextra \
	  -isystem "$$($(BIN)/python -c 'import jax; print(jax.ffi.include_dir())')"

docs: .venv/installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

notebooks: .venv/installed-dev
	$(BIN)/python -m docs.tools.outputs --check $(NOTEBOOKS)

outputs: .venv/installed-dev
	$(BIN)/python -m docs.tools.outputs $(PAGES)

benchmarks: .venv/installed
	$(BIN)/python -m benchmarks --out $(OUT)

# In the active environment, since a GPU machine may be offline and have its own build of JAX.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --out $(OUT)

peers: $(patsubst benchmarks/peers/%.txt,.peers/%/installed,$(wildcard benchmarks/peers/*.txt))

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("irlnx needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv

# Installing also compiles the C++ kernels, if their sources have changed.
.venv/installed: pyproject.toml $(CPP) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-dev: pyproject.toml $(CPP) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@ .venv/installed

# Each peer has an environment of its own, because their requirements conflict.
.peers/%/installed: benchmarks/peers/%.txt
	$(if $(filter pylcm,$*),$(NEWER_PYTHON),$(PYTHON)) -m venv .peers/$*
	.peers/$*/bin/python -m pip install --quiet --requirement $<
	$(if $(filter mdpax,$*),.peers/$*/bin/python -m pip install --quiet --no-deps mdpax==0.2.2)
	touch $@
