PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.15

# pip compiles nothing ahead, so with this set every process would compile PyTorch, JAX and this package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint types test-cpu test-cuda-host test-browser test-pythons test-gpu test-arm docs bench bench-gpu
.NOTPARALLEL:
.PRECIOUS: $(VENV)/.extra-%

demo: $(VENV)/.extra-examples
	$(BIN)/python examples/demo.py $(ARGS)

test: lint types test-cpu test-cuda-host docs

lint: $(VENV)/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: $(VENV)/.extra-dev
	$(BIN)/mypy

# One BLAS thread each, or the two workers fight over the cores.
test-cpu: $(VENV)/.extra-dev
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --ignore tests/cuda_host --ignore tests/browser $(ARGS)

# Compiles the generated CUDA and runs it on the CPU. Needs g++, and no GPU.
test-cuda-host: $(VENV)/.extra-dev
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 tests/cuda_host

# Drives the HTML drawings in headless Chromium.
test-browser: $(VENV)/.extra-dev $(VENV)/.extra-browser
	$(BIN)/python -m pytest -q tests/browser $(ARGS)

# The engine and `jit` lean on CPython and NumPy, so they are tested at both ends of what pyproject.toml admits.
# Tests that need a peer library are skipped there.
test-pythons: $(VENV)-oldest/.installed $(VENV)-newest/.installed
	status=0; for environment in $(^D); do \
		$$environment/bin/python -m pytest -q -p tests.cuda_host.optional_packages \
			$(or $(ARGS),tests/engine tests/jit tests/compiler tests/arrays) || status=1; \
	done; exit $$status

# Runs the compiler's tests on an emulated Arm processor. The script says what it needs.
test-arm:
	PYTHON="$(PYTHON)" tests/on_arm.sh $(ARGS)

docs: $(VENV)/.extra-dev
	$(BIN)/mkdocs build --strict --quiet

bench: $(VENV)/.extra-dev
	$(BIN)/python -m benchmarks $(ARGS)

# The GPU targets install nothing: they use the Python at hand, whose CuPy matches the machine's driver.
# Files that never name a device are not even imported, so their libraries need not be there.
# Four workers share the card if pytest-xdist is there, so JAX must not take all its memory.
test-gpu:
	PYTHONPATH="$(CURDIR)" XLA_PYTHON_CLIENT_PREALLOCATE=false OMP_NUM_THREADS=1 $(PYTHON) -m pytest -v -rs --tb=short --gpu \
		--continue-on-collection-errors -p tests.device_only -p tests.cuda_host.optional_packages \
		$$($(PYTHON) -c 'import xdist' 2>/dev/null && echo -n4) $(ARGS) \
		$$(grep -rlwE 'device|cuda|checked' tests --include 'test_*.py' --exclude-dir browser)

bench-gpu:
	$(PYTHON) -m benchmarks --device cuda --ahead 8 --output output/benchmarks-gpu.json $(or $(ARGS),workloads real)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each installed extra, so that pip runs again only when pyproject.toml changes.
$(VENV)/.extra-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

DEPENDENCIES := import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")

$(VENV)-oldest/.installed: pyproject.toml
	$(OLDEST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -c '$(DEPENDENCIES)' | sed 's/>=/==/' > $(@D)/oldest.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint $(@D)/oldest.txt --editable . pytest hypothesis
	touch $@

$(VENV)-newest/.installed: pyproject.toml
	$(NEWEST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable . pytest hypothesis
	touch $@
