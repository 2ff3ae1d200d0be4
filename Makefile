PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-integrations lint format

demo: .venv/installed
	$(BIN)/loopguard demo

test: .venv/installed
	$(BIN)/pytest -q -n auto

# Real frameworks and real programs. Each suite installs what it needs; SUITES="redis browser" picks some.
SUITES ?= $(patsubst tests/integrations/%/run,%,$(wildcard tests/integrations/*/run))
test-integrations: $(SUITES:%=suite-%)

suite-%: .venv/installed
	bash tests/integrations/$*/run

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python .ci/check_api.py

format: .venv/installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python .venv --editable ".[redis,server]" --group test --group lint
	touch $@
