PYTHON ?= python3
BIN := .venv/bin
ENVIRONMENTS := .venv/verifiers/installed .venv/verifiers-classic/installed .venv/openenv/installed

export PATH := $(PATH):$(CURDIR)/.venv/bubblewrap/bin
# The set-up compiles no module, since few are ever imported. Those have to be kept for the next process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs lint test test-cpu test-gpu-code test-compiling test-floor collect benchmark gpu gpu-wheels

demo: .venv/installed
	$(BIN)/groupwise train examples/addition.toml

docs: .venv/installed
	$(BIN)/mkdocs build

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: .venv/installed
	$(MAKE) --jobs 2 --no-print-directory lint collect docs $(ENVIRONMENTS) .venv/sandbox
	$(MAKE) --jobs 3 --no-print-directory test-cpu test-gpu-code test-compiling

# It compiles what the tests import, which each of their processes would otherwise do at the same time.
# An error shows when they run.
collect: .venv/installed
	-$(BIN)/pytest --collect-only >/dev/null

# The processes fill the cores, so each has one thread. Tests of threads set their own count.
test-cpu: .venv/installed $(ENVIRONMENTS) .venv/sandbox
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --durations 10 \
		--ignore tests/gpu --ignore tests/model/test_compiling.py

# These need no GPU. They give way to the other tests just so far that they do not end last.
test-gpu-code: .venv/installed
	OMP_NUM_THREADS=1 nice -n 2 $(BIN)/pytest --quiet -p tests.gpu.simulator.plugin tests/gpu

# It may wait long for a core, so pytest sets it no deadline.
test-compiling: .venv/installed
	OMP_NUM_THREADS=1 nice -n 4 $(BIN)/pytest --quiet -o faulthandler_timeout=0 tests/model/test_compiling.py

# The model tests on the oldest transformers that is accepted, which goes into a folder of its own.
test-floor: .venv/installed
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/floor transformers==5.17.0 "huggingface-hub<2"
	PYTHONPATH=$(CURDIR)/.venv/floor PYTEST_ADDOPTS="-p no:huggingface_hub" OMP_WAIT_POLICY=passive \
		$(BIN)/pytest --numprocesses 2 --dist loadfile tests/model tests/serve/test_broadcast.py

benchmark: .venv/installed
	$(BIN)/python benchmarks/against_trl.py

# With .venv if it is there. Otherwise with the machine's own Python, and the wheels of `make gpu-wheels`.
gpu:
	@benchmarks/gpu.sh $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))

gpu-wheels: .venv/installed
	rm -rf .whl
	$(BIN)/python -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 --dest .whl \
		$(foreach tag,_2_28 _2_24 _2_17 2014,--platform manylinux$(tag)_x86_64) \
		--requirement requirements-gpu.txt --constraint requirements-dev.txt
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir .whl .

# The stamp is written last, so an interrupted set-up is simply done again.
.venv/installed: requirements-dev.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "groupwise needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --requirement requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

# Packages whose pins clash with the set-up's. Each has a folder, which its tests put on PYTHONPATH.
$(ENVIRONMENTS): .venv/%/installed: requirements-%.txt | .venv/installed
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	touch $@

# The sandbox: Debian's for root, and otherwise conda-forge's.
# It has a stamp, since make may hold a target with a phony prerequisite back until another job has ended.
.venv/sandbox: | .venv/installed
	@command -v bwrap >/dev/null \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq bubblewrap >/dev/null; } \
		|| $$(command -v micromamba || command -v conda || echo false) create -qy -p $(CURDIR)/.venv/bubblewrap -c conda-forge bubblewrap \
		|| { echo "The tests need bubblewrap: sudo apt install bubblewrap" >&2; exit 1; }
	touch $@
