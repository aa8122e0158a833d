PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile
NATIVE := CMakeLists.txt $(shell find csrc -type f)

# Without a GPU driver, cuDNN compiles kernels with the libcuda that `make driver` fetches.
export LD_LIBRARY_PATH := $(LD_LIBRARY_PATH)$(if $(LD_LIBRARY_PATH),:)$(CURDIR)/.driver/cuda-compat

.PHONY: demo test test-all lint driver

# Checking for a GPU needs libcuda. If it is missing and cannot be fetched, the demo says how to get it.
demo: .venv/built
	@$(BIN)/python -c 'import ctypes; ctypes.CDLL("libcuda.so.1")' 2> /dev/null \
		|| ! command -v micromamba > /dev/null || $(MAKE) driver || true
	$(BIN)/python examples/demo.py

test: .venv/built .venv/developed
	$(PYTEST) -m "not slow"

test-all: test
	$(PYTEST) -m slow

lint: .venv/built .venv/developed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/stubtest dtype_bridge._C --allowlist .ci/stubtest-allowlist
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(filter csrc/%,$(NATIVE))

driver:
	micromamba create --quiet --yes --prefix $(CURDIR)/.driver --channel conda-forge cuda-compat

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/built: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(PIP) scikit-build-core pybind11
	$(PIP) --no-build-isolation --editable .
	touch $@

# The last two are wanted for their C++ headers alone, and their dependencies clash with the DSL's.
.venv/developed: pyproject.toml | .venv/built
	$(PIP) --no-build-isolation --editable '.[dev]'
	$(PIP) --no-deps nvidia-cutlass==4.2.0.0 nvidia-cuda-cccl
	touch $@
