# Each target sets up what it needs in $(VENV). To use another Python: make test PYTHON=python3.14t VENV=.venv-3.14t
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CORE := $(wildcard src/*.p* src/platform/*.h) setup.py

.PHONY: build demo test lint bench report clean

demo: build
	$(BIN)/python examples/demo.py

build: $(VENV)/.built

test: build $(VENV)/.has-test
	$(BIN)/python -m pytest $(ARGS)

lint: build $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint src/*.p*
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest fastlimit._core

bench: build $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python -m pytest benchmarks --benchmark-columns=median,iqr $(ARGS)

# The docs' tables and pictures, from a fresh run.
report: bench
	$(BIN)/python -m benchmarks.report

clean:
	rm -rf build dist *.egg-info fastlimit/*.so $(VENV)/.built

include checks/checks.mk

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

$(VENV)/.built: $(CORE) pyproject.toml $(VENV)/.created
	$(BIN)/python -m pip install --quiet --editable . 2> $(VENV)/build.log || { cat $(VENV)/build.log; exit 1; }
	touch $@

$(VENV)/.has-%: pyproject.toml $(VENV)/.created
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
