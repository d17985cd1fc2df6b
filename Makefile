PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# A login node has no GPU to find, so GPU=1 asks for CUDA, and the environment remembers that.
GPU := $(shell (test -e $(VENV)/.gpu || nvidia-smi --list-gpus) >/dev/null 2>&1 && echo 1 || echo 0)
ifeq ($(GPU),1)
GPU_EXTRA := ,gpu
else ifneq ($(GPU),0)
$(error GPU=$(GPU) is not understood. GPU=1 adds CUDA, and GPU=0 leaves it out)
endif
CPU_TORCH = $(shell grep '^torch==' constraints.txt)+cpu

# Paths reach the script as they were typed, through the environment.
override INPUT := $(value INPUT)
override OUTPUT := $(value OUTPUT)
export INPUT OUTPUT

.PHONY: help install pretrain test lint wheel docs bench bench-gpu clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-9s %s\n", $$1, $$2}' Makefile

install: $(VENV)/.installed ## Build .venv, with CUDA where there is an NVIDIA GPU; GPU=1 or 0 decides

pretrain: $(VENV)/.installed ## Train on INPUT=path, data_in/ or the demo; OUTPUT=folder, ARGS="flags"
	@exec $(BIN)/python -m scripts.pretrain $(ARGS)

test: $(VENV)/.installed-dev ## Run the tests
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.installed-dev ## Run ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: $(VENV)/.installed ## Build dist/*.whl, and run it in a new environment with the lowest versions
	rm -rf build dist
	$(BIN)/python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist .
	sed -nE '/^dependencies/,/^]/ s/^ *"([^[>]+).*>=([0-9.]+).*/\1==\2/p' pyproject.toml > build/lowest.txt
	PYTHON=$(PYTHON) scripts/check_install.sh --constraint build/lowest.txt dist/*.whl

docs: $(VENV)/.installed ## Write docs/flags.md from the settings' declarations
	$(BIN)/python -m scripts.flags_page

bench: $(VENV)/.installed-dev ## Time training beside two PyTorch peers, on INPUT=path or the demo
	@$(BIN)/python -m benchmarks.throughput $${INPUT:+--input_file="$$INPUT"} $(ARGS)

# PyTorch's CUDA libraries would overwrite TensorFlow's, so it has an environment of its own.
JAX_VENV ?= .venv-bench/jax
PEERS_VENV ?= .venv-bench/peers

ifeq ($(GPU),1)
bench-gpu: $(VENV)/.installed $(PEERS_VENV)/.installed ## Time training on a GPU beside PyTorch; without one, try the exported step in JAX
	@$(BIN)/python -m benchmarks.gpu --peers_python=$(PEERS_VENV)/bin/python $${INPUT:+--input_file="$$INPUT"} $(ARGS)
else
bench-gpu: $(VENV)/.installed-dev $(JAX_VENV)/.installed
	@$(BIN)/python -m benchmarks.gpu_export build/steps --small --steps=40 --cases bert modernbert base-128 $${INPUT:+--input_file="$$INPUT"} $(ARGS)
	@$(JAX_VENV)/bin/python -m benchmarks.gpu_run build/steps --attention=plain --nopeers
endif

$(JAX_VENV)/.installed:
	@$(PYTHON) -m venv $(JAX_VENV)
	@$(JAX_VENV)/bin/python -m pip install --quiet --disable-pip-version-check 'jax>=0.10.2,<0.12'
	@touch $@

$(PEERS_VENV)/.installed: pyproject.toml constraints.txt
	@echo "Installing PyTorch's CUDA build into $(PEERS_VENV), which takes a few gigabytes"
	@$(PYTHON) -m venv $(PEERS_VENV)
	@$(PEERS_VENV)/bin/python -m pip install --quiet --disable-pip-version-check \
		--constraint constraints.txt --editable . torch transformers
	@touch $@

clean: ## Delete .venv and caches; runs and text stay
	rm -rf $(VENV) .venv-bench build dist *.egg-info .pytest_cache .mypy_cache .ruff_cache .hypothesis
	find bertpre benchmarks scripts tests -name __pycache__ -prune -exec rm -rf {} +

$(VENV)/.gpu:
	@mkdir -p $(VENV) && touch $@

$(VENV)/.installed: pyproject.toml constraints.txt $(if $(GPU_EXTRA),$(VENV)/.gpu)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "bertpre needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	@echo "Installing into $(VENV), which takes a few minutes the first time"
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(PIP) --editable '.[parquet$(GPU_EXTRA)]'
	@test $(GPU) = 1 || rm -f $(VENV)/.gpu
	@touch $@

# On Linux, PyPI's torch brings its own cuDNN and NCCL, which overwrite those that TensorFlow loads.
# seqeval has no wheel, and an older pip fails to build it without --use-pep517.
$(VENV)/.installed-dev: $(VENV)/.installed
	@echo "Installing what the tests and benchmarks need"
	@test "$$(uname)" != Linux || $(PIP) --no-deps $(CPU_TORCH) 2>/dev/null \
		|| $(PIP) --no-deps $(CPU_TORCH) --index-url https://download.pytorch.org/whl/cpu
	@$(PIP) --use-pep517 --editable '.[dev]'
	@touch $@
