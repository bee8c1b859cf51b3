PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench cuda-tools wheels test-gpu bench-gpu

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m pytest -n 2

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-logo

# Rewrites docs/performance.*. One suite alone: make bench SUITE=formulas
bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks $(or $(SUITE),all) --save

# NVRTC and pycuda, without which `make test` skips the tests that compile and launch CUDA. It needs g++, but no GPU.
cuda-tools: $(VENV)/.installed-dev build/pycuda/.built
	$(BIN)/python -m pip install --quiet --find-links build/pycuda --only-binary pycuda --editable '.[cuda]'

build/pycuda/.built: tools/build_pycuda.py
	$(PYTHON) tools/build_pycuda.py --quick build/pycuda
	@touch $@

# For a GPU machine with no network: run `make wheels` elsewhere with the same version of Python, and copy build/wheels.
wheels:
	$(PYTHON) tools/gpu_machine.py wheels

test-gpu:
	$(PYTHON) tools/gpu_machine.py test $(ARGS)

bench-gpu:
	$(PYTHON) tools/gpu_machine.py bench $(ARGS)

# pip, not python: a failed `venv` leaves the interpreter behind.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "tcdsl needs Python 3.11 or newer: make PYTHON=/path/to/python3.11"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.installed
