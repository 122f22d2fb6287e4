# `make demo` and `make test` install what they need into .venv. The first run of anything
# on llama.cpp compiles it, which takes about 15 CPU-minutes.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet
# The release that the tests are run with.
TORCH := torch==2.13.0

IS_GGUF := $(shell test -f "$(MODEL)" || echo "$(MODEL)" | grep -qiE 'gguf|:' && echo yes)
DEMO_ENGINE := $(if $(IS_GGUF),llamacpp,transformers)

.PHONY: demo test test-slow lint bench-speed bench-tools docs

demo: .venv/$(DEMO_ENGINE).installed
	$(BIN)/python cookbook/agent.py $(if $(MODEL),"$(MODEL)")

test: .venv/dev.installed
	$(BIN)/pytest

test-slow: .venv/dev.installed
	$(BIN)/pytest -m slow

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for platform in linux darwin win32; do $(BIN)/mypy --platform $$platform || exit; done

bench-speed: .venv/dev.installed
	$(BIN)/python -m benchmarks.batching
	$(BIN)/python -m benchmarks.overhead

bench-tools: .venv/dev.installed
	$(BIN)/python -m benchmarks.tool_calls

docs: .venv/dev.installed
	$(BIN)/python -m tests.support.generated_docs

.venv/pip.installed:
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	touch $@

.venv/llamacpp.installed: pyproject.toml .venv/pip.installed
	$(INSTALL) --editable ".[llamacpp]" --group demo
	touch $@

.venv/transformers.installed: pyproject.toml .venv/pip.installed
	$(INSTALL) $(TORCH)
	$(INSTALL) --editable ".[transformers]" --group demo
	touch $@

.venv/dev.installed: .venv/llamacpp.installed .venv/transformers.installed
	$(INSTALL) --group dev
	touch $@
