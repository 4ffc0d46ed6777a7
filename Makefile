PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := $(sort $(shell find authority journal lifecycle replay -type f ! -name '*.pyc'))
# The editable install links each source file, so it is repeated when the list of them changes.
LISTED := $(VENV)/.sources-$(firstword $(shell echo $(SOURCES) | cksum))
PIP := $(BIN)/python -m pip install --quiet

.PHONY: demo test lint bench clean

demo: $(LISTED)
	$(BIN)/python examples/demo.py

test: $(VENV)/.extra-test $(LISTED)
	$(BIN)/python -m pytest -n 3 $(if $(ALL),,-m 'not slow') $(ARGS)

lint: $(VENV)/.extra-lint $(LISTED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.extra-bench $(LISTED)
	$(BIN)/python -m bench speed $(ARGS)

clean:
	rm -rf $(VENV) build *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.extra-%: pyproject.toml | $(BIN)/python
	$(PIP) -e '.[$*]' --config-settings editable_mode=strict
	touch $@

$(LISTED): pyproject.toml | $(BIN)/python
	$(PIP) -e . --config-settings editable_mode=strict
	rm -f $(VENV)/.sources-*
	touch $@
