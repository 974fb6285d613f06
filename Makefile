PYTHON ?= python3
JOBS ?= auto

# Python compiles a module when it is first imported, which takes far less time than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE

PY := .venv/bin/python
PIP := PIP_USER=0 $(PY) -m pip install --quiet --disable-pip-version-check --no-compile
VENV := .venv/.installed
STACKS := $(patsubst requirements/stack-%.txt,.venv/stacks/%/.installed,$(wildcard requirements/stack-*.txt))

.PHONY: setup sync build demo lint api test
.NOTPARALLEL:

setup: $(VENV)

$(VENV): requirements/torch.txt requirements/triton.txt requirements/dev.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("Python 3.10 or later is needed: make PYTHON=...")'
	$(PY) -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv .venv
	$(PIP) -r requirements/torch.txt
	$(PY) -c 'import importlib.metadata as m, sys; sys.exit(not any("triton" in r for r in m.requires("torch")))' \
		|| $(PIP) -r requirements/triton.txt
	$(PIP) -r requirements/dev.txt
	touch $@

.venv/stacks/%/.installed: requirements/stack-%.txt | $(VENV)
	rm -rf $(@D) && mkdir -p $(@D)
	$(PIP) --no-deps --target $(@D) -r $<
	touch $@

sync: $(VENV)
	$(PY) scripts/sync.py

build: sync
	$(PY) scripts/build.py

demo: build
	$(PY) examples/demo.py

lint: $(VENV)
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy

api: sync
	$(PY) scripts/check_public_api.py

test: lint api build $(STACKS)
	$(PY) -m pytest -q -n $(JOBS) --maxprocesses 4 --dist worksteal
