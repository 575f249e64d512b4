# Every target sets up what it needs in $(VENV).
#
#   make quickstart [ARGS="segmentation-3.0.onnx speech.wav"]
#   make test [ARGS="pytest's arguments"] [JAX=0.11.2]
#   make lint

PYTHON ?= $(or $(shell command -v python3.12),python3)
VENV ?= .venv
# A version of JAX, or a series such as 0.12. Empty takes the newest that the package supports.
JAX ?=
# JAX's CUDA build where there is an NVIDIA GPU. CUDA 13 needs driver 580.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk -F. '/^[0-9]/ { print ($$1 >= 580 ? "cuda13" : "cuda12"); exit }')

BIN := $(VENV)/bin
SET_UP := $(VENV)/set-up-$(JAX)-$(CUDA)

.PHONY: quickstart test lint

quickstart: $(SET_UP).examples
	$(BIN)/python examples/quickstart.py $(ARGS)

test: $(SET_UP).test
	$(BIN)/python -m pytest $(ARGS)

lint: $(SET_UP).test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 12) or sys.exit("Python 3.12 or newer is needed: pass PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

# One environment serves every version of JAX, so a set-up for another version ends the earlier ones.
$(SET_UP).%: pyproject.toml | $(BIN)/pip
	rm -f $(filter-out $(SET_UP).%,$(wildcard $(VENV)/set-up-*))
	$(BIN)/pip install --upgrade --editable '.[$*$(CUDA:%=,%)]' $(JAX:%='jax==%.*')
	touch $@
