PYTHON ?= python3
PROMPT ?= A baker packs 96 rolls into bags of 8. How many bags does she fill?
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraints constraints.txt --editable

export PROMPT
# Without bytecode, every vLLM process compiles its sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint

demo: .venv/base.installed
	$(BIN)/lrs generate "$$PROMPT"

test: .venv/all.installed
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

test-slow: .venv/all.installed
	$(BIN)/pytest -q -m slow

lint: .venv/all.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/base.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) .
	touch $@

.venv/all.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) '.[vllm,saelens,datasets,rl,dev]'
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target .venv/oldest-triton 'triton==3.6.*; sys_platform == "linux"'
	touch $@
