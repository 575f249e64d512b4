# Every target sets up what it needs in $(VENV).
#
#   make quickstart [ARGS="segmentation-3.0.onnx speech.wav"]
#   make test [ARGS="pytest's arguments"] [JAX=0.11.2] [FLAX=0.12.10]
#   make sweep [ARGS="pytest's arguments"]
#   make lint

PYTHON ?= $(or $(shell command -v python3.12),python3)
VENV ?= .venv
# Versions, or series such as 0.12. Empty takes the newest that the package supports.
JAX ?=
FLAX ?=
# JAX's CUDA build where there is an NVIDIA GPU. CUDA 13 needs driver 580 and compute capability 7.5, CUDA 12 driver 525.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '$$1 + 0 >= 525 { found = 1; if ($$1 + 0 < 580 || $$2 + 0 < 7.5) old = 1 } \
		END { if (found) print (old ? "cuda12" : "cuda13") }')

BIN := $(VENV)/bin
SET_UP := $(VENV)/set-up-$(JAX)-$(FLAX)-$(CUDA)
# Later releases of PyTorch bring CUDA 13's libraries, which overwrite CUDA 12's cuDNN and hide its ptxas from JAX.
PINS.test.cuda12 := 'torch<2.11'

.PHONY: quickstart test sweep lint

quickstart: $(SET_UP).examples
	$(BIN)/python examples/quickstart.py $(ARGS)

# ARGS="-m 'not sweep'" adds the slow tests.
test: MARKERS := not slow and not sweep
sweep: MARKERS := sweep
test sweep: $(SET_UP).test $(if $(CUDA),,$(SET_UP).assembler)
	$(BIN)/python -m pytest -m '$(MARKERS)' -n auto --maxprocesses 8 --dist worksteal $(ARGS)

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
	$(BIN)/pip install --upgrade --editable '.[$*$(CUDA:%=,%)]' $(JAX:%='jax==%.*') 'flax$(FLAX:%===%.*)' $(PINS.$*.$(CUDA))
	touch $@

# A CUDA build has its own compiler. This one stays off JAX's path, where it would look for a GPU at every start.
$(SET_UP).assembler: $(SET_UP).test
	rm -rf $(VENV)/assembler
	$(BIN)/pip install 'pip>=25.1'
	$(BIN)/pip install --target $(VENV)/assembler --group assembler \
		"jax-cuda13-pjrt<=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)'); sys_platform == 'linux'"
	touch $@
