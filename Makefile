# Any Python can start this: it only installs uv, which finds or fetches the version in .python-version.
PYTHON ?= python3
LATEST_PYTHON := 3.15
PROMPT ?= A baker packs 96 rolls into bags of 8. How many bags does she fill?
BIN := .venv/bin
UV := .tools/bin/uv
INSTALL := $(UV) pip install --quiet --python $(BIN)/python

export PROMPT
# Without bytecode, every vLLM process compiles its sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-latest lint

demo: .venv/base.installed
	$(BIN)/lrs generate "$$PROMPT"

test: .venv/all.installed
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -m "not slow"

test-slow: .venv/all.installed
	$(BIN)/pytest -q -m slow

# vLLM holds Python, torch and Triton back. Without it, users get the latest of each.
test-latest: | $(UV)
	$(UV) venv --quiet --allow-existing --python $(LATEST_PYTHON) .tools/latest
	$(UV) pip install --quiet --python .tools/latest/bin/python --upgrade --editable . pytest pytest-xdist hypothesis
	.tools/latest/bin/pytest -q -n 2 --dist loadfile -m "not slow" tests/core/test_step.py tests/hf/test_scope.py \
		tests/training/test_fit.py::test_fit_equals_its_three_stages

lint: .venv/all.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet uv

.venv/created: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed --python $$(cat .python-version) .venv
	touch $@

.venv/base.installed: .venv/created pyproject.toml constraints.txt
	$(INSTALL) --constraints constraints.txt --editable .
	touch $@

.venv/all.installed: .venv/created pyproject.toml constraints.txt
	$(INSTALL) --constraints constraints.txt --editable '.[vllm,saelens,datasets,rl,dev]'
	$(INSTALL) --no-deps --target .venv/oldest-triton 'triton==3.6.*; sys_platform == "linux"'
	touch $@
