# Every target sets up what it needs in .venv. Pass options on with ARGS, as in `make test ARGS="-k paged"`.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The torch build that fits the machine: xpu, cpu, or default for the one on PyPI (NVIDIA GPUs, macOS).
INTEL_GPU := $(shell $(PYTHON) -I lightx2v_xpu/placement/pci.py)
PYPI_FITS := $(or $(wildcard /dev/nvidia0),$(filter Darwin,$(shell uname)))
TORCH ?= $(if $(INTEL_GPU),xpu,$(if $(PYPI_FITS),default,cpu))
TORCH_VERSION ?= 2.16.0
TORCH_INDEX ?= https://download.pytorch.org/whl/$(TORCH)

PACKAGE := pyproject.toml setup.py $(wildcard csrc/cpu/*)
INSTALL := $(BIN)/pip install -q
XE_TOOLS := xe-spirv xe-check xe-runtimes xe-linked xe-simulate xe-symbols

.PHONY: demo test lint doctor bench device-check sanitize install-check torch wheel-linux wheel-windows wine-check
.PHONY: $(XE_TOOLS)

demo: $(VENV)/.user
	$(BIN)/lightx2v-xpu demo $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

doctor: $(VENV)/.user
	$(BIN)/lightx2v-xpu doctor --full $(ARGS)

bench: $(VENV)/.user
	$(BIN)/lightx2v-xpu bench $(ARGS)

device-check: $(VENV)/.dev
	$(BIN)/pytest tests/backends -k xpu $(ARGS)
	$(BIN)/lightx2v-xpu doctor --report
	$(BIN)/lightx2v-xpu bench

sanitize: $(VENV)/.dev
	$(BIN)/python -m tools.cpu.sanitize $(ARGS)

$(XE_TOOLS): xe-%: $(VENV)/.dev
	$(BIN)/python -m tools.xe.$* $(ARGS)

# These need no torch of their own, so their tools have a small environment.
TOOLS := build/tools
WITH_TOOLS := PATH="$(abspath $(TOOLS))/bin:$$PATH"

install-check: $(TOOLS)/.ready
	$(WITH_TOOLS) tools/install_check.sh $(ARGS)

wheel-linux wheel-windows: wheel-%: $(TOOLS)/.ready
	$(WITH_TOOLS) tools/wheel.sh $*

wine-check: wheel-windows
	$(WITH_TOOLS) tools/wine_check.sh $(ARGS)

$(TOOLS)/.ready:
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/pip install -q auditwheel build patchelf wheel
	touch $@

# PyPI lacks the xpu and cpu builds. A mirror or folder that pip is set up with comes before PyTorch's own index.
FROM_PYPI := $(INSTALL) torch==$(TORCH_VERSION)
SPECIAL_BUILD := $(FROM_PYPI)+$(TORCH) 2>/dev/null || $(FROM_PYPI)+$(TORCH) --retries 1 --index-url $(TORCH_INDEX)
# The cpu build is only smaller than PyPI's. Nothing can stand in for the xpu build.
GET_default := $(FROM_PYPI)
GET_cpu := $(SPECIAL_BUILD) 2>/dev/null || $(FROM_PYPI)
GET_xpu := $(SPECIAL_BUILD) || { echo "Only torch's XPU build sees an Intel GPU, and $(TORCH_INDEX) did not supply it. \
Set TORCH_INDEX to a mirror, or TORCH=default to do without the GPU." >&2; exit 1; }

torch: $(VENV)/.torch-$(TORCH_VERSION)

$(VENV)/.torch-$(TORCH_VERSION):
	@$(PYTHON) -c 'import sys; sys.exit("Set PYTHON to Python 3.12 or later." if sys.version_info < (3, 12) else 0)'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing torch $(TORCH_VERSION) ($(TORCH))"
	@$(or $(GET_$(TORCH)),$(error TORCH must be xpu, cpu or default))
	@rm -f $(VENV)/.torch*
	touch $@

$(VENV)/.user: $(PACKAGE) $(VENV)/.torch-$(TORCH_VERSION)
	$(INSTALL) torch==$(TORCH_VERSION) -e .
	touch $@

# The GPU builds of torch bring their own Triton. Beside the CPU build, the tests run Triton's interpreter.
$(VENV)/.dev: $(PACKAGE) $(VENV)/.torch-$(TORCH_VERSION)
	$(INSTALL) torch==$(TORCH_VERSION) -e ".[dev]"
	$(BIN)/python -c 'import triton' 2>/dev/null || $(INSTALL) "triton==3.9.*"
	touch $@ $(VENV)/.user
