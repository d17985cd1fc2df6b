PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
GPU := $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo ,gpu)

# Paths reach the script as they were typed, through the environment.
override INPUT := $(value INPUT)
override OUTPUT := $(value OUTPUT)
export INPUT OUTPUT

.PHONY: help install pretrain test lint wheel docs bench clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / {printf "  make %-9s %s\n", $$1, $$2}' Makefile

install: $(VENV)/.installed ## Build .venv, with the gpu extra where there is an NVIDIA GPU

pretrain: $(VENV)/.installed ## Train on INPUT=path, data_in/ or the demo; OUTPUT=folder, ARGS="flags"
	@exec $(BIN)/python -m scripts.pretrain $(ARGS)

test: $(VENV)/.installed-dev ## Run the tests
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile $(ARGS)

lint: $(VENV)/.installed-dev ## Run ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: $(VENV)/.installed ## Build dist/*.whl, and pretrain with it in a new environment
	rm -rf build dist
	$(BIN)/python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist .
	PYTHON=$(PYTHON) scripts/check_install.sh --constraint constraints.txt dist/*.whl

docs: $(VENV)/.installed ## Write docs/flags.md from the settings' declarations
	$(BIN)/python -m scripts.flags_page

bench: $(VENV)/.installed-dev ## Time training beside two PyTorch peers, on INPUT=path or the demo
	@$(BIN)/python -m benchmarks.throughput $${INPUT:+--input_file="$$INPUT"} $(ARGS)

clean: ## Delete .venv and caches; runs and text stay
	rm -rf $(VENV) build dist *.egg-info .pytest_cache .mypy_cache .ruff_cache .hypothesis
	find bertpre benchmarks scripts tests -name __pycache__ -prune -exec rm -rf {} +

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "bertpre needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	@echo "Installing into $(VENV), which takes a few minutes the first time"
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(PIP) --editable '.[parquet$(GPU)]'
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	@echo "Installing what the tests and benchmarks need"
	@$(PIP) --editable '.[dev]'
	@touch $@
