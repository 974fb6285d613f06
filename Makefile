PYTHON ?= python3
JOBS ?= auto

# Python compiles a module when it is first imported, which takes far less time than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE

PY := .venv/bin/python
PIP := PIP_USER=0 $(PY) -m pip install --quiet --disable-pip-version-check --no-compile
VENV := .venv/.installed
STACKS := $(patsubst requirements/stack-%.txt,.venv/stacks/%/.installed,$(wildcard requirements/stack-*.txt))

.PHONY: setup stacks sync build demo lint api test test-fast test-gpu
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

stacks: $(STACKS)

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

# The side stacks are installed while the checks run.
test: $(VENV)
	$(MAKE) stacks & stacks=$$!; $(MAKE) lint api build; checks=$$?; wait $$stacks && exit $$checks
	$(PY) -m pytest -q -n $(JOBS) --maxprocesses 4 --dist worksteal

# The host code, and each op's kernels on small random calls.
FAST := runtime test_layout.py test_self_test.py conv norm delta_rule/test_arguments.py delta_rule/test_decode.py \
	delta_rule/test_random.py mla/test_arguments.py mla/test_mla.py integrations/test_switch.py

test-fast: sync
	$(PY) -m ruff check
	$(PY) -m pytest -q -n $(JOBS) --maxprocesses 4 --dist worksteal -m "not targets" $(addprefix tests/native/,$(FAST))

test-gpu: $(VENV)
	@$(PY) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch finds no GPU")'
	$(PY) -m pytest -q -n $(JOBS) --maxprocesses 15 tests/native/test_every_kernel.py $(if $(ARCH),--run-as $(ARCH))
