# Needs Python 3.11 or newer, pip and make. Everything is installed into .venv.
PYTHON ?= $(if $(wildcard .venv/bin/python),.venv/bin/python,python3)
BIN := .venv/bin
JOBS ?= 2
# A file's tests stay in one process, where they share their clusters and compiled kernels.
PYTEST := $(BIN)/python -m pytest -n $(JOBS) --dist loadfile

.PHONY: demo test test-slow test-all lint gpu-check

# Cluster the pixels of two photographs on two workers.
demo: .venv/.demo
	$(BIN)/python pipelines/sample_data.py photographs demo/photographs.zarr
	@echo "The first run also compiles the kernels for this processor."
	$(BIN)/daskkm run pipelines/demo.yaml --overwrite

test: .venv/.dev
	$(PYTEST) -m "not slow"

test-slow: .venv/.dev
	$(PYTEST) -m slow

test-all: test test-slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing, so that it works on an offline GPU host.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet -e ".[xarray]" pillow
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@
