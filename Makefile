PYTHON ?= python3
# The GPU machine's version of Python, as found on this one.
GPU_PYTHON ?= $(if $(filter file,$(origin PYTHON)),python3.12,$(PYTHON))
MINUTES ?= 10
# The release for `make test-jax`: the oldest that tcdsl works with.
JAX ?= 0.6.2
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-long test-jax fetch-jax lint bench cuda-tools wheels gpu test-gpu bench-gpu

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# Many tests start Python anew, so the bytecode is written first, even under PYTHONDONTWRITEBYTECODE.
test: lint
	$(BIN)/python -m compileall -q tcdsl
	$(BIN)/python -m pytest -n 2 $(ARGS)

# Every test, with the sweeps at full length.
test-long:
	$(MAKE) test ARGS="-m ''"

# The tests on JAX's tracers, with another release than the one in the environment.
test-jax: $(VENV)/.installed-dev fetch-jax
	PYTHONPATH=build/jax-$(JAX) $(BIN)/python -m pytest -n 2 tests/interop/test_jax*.py tests/cuda/test_launch_jax.py $(ARGS)

fetch-jax: build/jax-$(JAX)/.installed

build/jax-%/.installed: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) jax==$* jaxlib==$*
	@touch $@

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-logo

# Rewrites docs/performance.*. One suite alone: make bench SUITE=formulas. The figures as AVX2: make bench ARGS=--avx2
bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks $(or $(SUITE),all) --save $(ARGS)

# NVRTC and pycuda, without which `make test` skips the tests that compile and launch CUDA. It needs g++, but no GPU.
cuda-tools: $(VENV)/.installed-dev build/pycuda/.built
	$(BIN)/python -m pip install --quiet --find-links build/pycuda --only-binary pycuda --editable '.[cuda]' 'nvidia-cuda-nvdisasm>=13'

build/pycuda/.built: tools/build_pycuda.py
	$(PYTHON) tools/build_pycuda.py --quick build/pycuda
	@touch $@

# The kit for a GPU machine with no network: build it here, and copy build/wheels there.
wheels:
	$(PYTHON) tools/gpu_kit.py --python $(GPU_PYTHON) $(ALSO)

# On the GPU machine: the tests, then the benchmark. These three each end within MINUTES.
gpu:
	$(PYTHON) tools/gpu_machine.py --minutes $(MINUTES) both

test-gpu:
	$(PYTHON) tools/gpu_machine.py --minutes $(MINUTES) test $(ARGS)

bench-gpu:
	$(PYTHON) tools/gpu_machine.py --minutes $(MINUTES) bench $(ARGS)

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
