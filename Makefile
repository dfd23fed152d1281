# Needs Python 3.11 or newer. Each target installs what it needs, into .venv*/ alone.
# ARGS goes to the program that a target runs: make serve ARGS="--port 9000".

PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
PINNED := $(INSTALL) --constraint constraints.txt
INPUTS := pyproject.toml constraints.txt

# One of the benchmark's peers needs Python 3.12, and is left out without it.
BENCH_PYTHON ?= $(shell for python in python3.14 python3.13 python3.12 \
	$$(ls -dr "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python 2>/dev/null) $(PYTHON); \
	do "$$python" -c "import ensurepip" 2>/dev/null && echo "$$python" && break; done)

# Otherwise each of the tests' workers would compile every test again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve demo example test lint fuzz crash bench interop docs

serve: .venv/.runtime
	exec $(BIN)/receiver serve $(ARGS)

demo: .venv/.runtime
	@mkdir -p output && rm -f output/demo.db*
	@printf '\nFirst pass: each distinct update runs its handlers.\n\n'
	@RECEIVER_LOG_LEVEL=warning $(BIN)/receiver replay samples --ledger output/demo.db
	@printf '\nSecond pass: every delivery is a duplicate, and nothing runs.\n\n'
	@RECEIVER_LOG_LEVEL=warning $(BIN)/receiver replay samples --ledger output/demo.db

example: .venv/.test
	$(BIN)/python docs/examples/run.py

# Many tests mostly wait for a process, so there are more workers than a small machine has cores.
test: .venv/.test .venv-a2a03/.ready
	$(BIN)/python -m pytest --numprocesses 5 --dist worksteal -rfEs $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.test
	$(BIN)/python -m tests.docs.api_reference

fuzz: .venv/.test
	$(BIN)/python -m tests.fuzz $(or $(ARGS),100000)

crash: .venv/.test
	$(BIN)/python -m tests.crash $(ARGS)

interop: .venv/.test
	$(BIN)/python -m tests.interop $(ARGS)

bench: .venv-bench/.ready
	.venv-bench/bin/python -m tests.bench $(ARGS)

# pip reads dependency groups from 25.1 on.
.venv/.runtime: $(INPUTS)
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PINNED) "pip>=25.1"
	$(BIN)/python $(PINNED) --editable .
	touch $@

.venv/.test .venv/.lint: .venv/.%: .venv/.runtime
	$(BIN)/python $(PINNED) --editable ".[postgres,otel]" --group $*
	touch $@

# The tests' A2A 0.3 agent runs on the SDK of that time.
.venv-a2a03/.ready: tests/agents/requirements-0.3.txt
	$(PYTHON) -m venv .venv-a2a03
	.venv-a2a03/bin/python $(INSTALL) --requirement $<
	touch $@

.venv-bench/.ready: $(INPUTS)
	$(BENCH_PYTHON) -m venv .venv-bench
	.venv-bench/bin/python $(PINNED) "pip>=25.1"
	.venv-bench/bin/python $(PINNED) --editable ".[postgres]" --group bench
	touch $@
