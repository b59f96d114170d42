# Every target sets up what it needs in .venv. Pass options on with ARGS, as in `make test ARGS="-k paged"`.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The torch build that fits the machine: xpu, cpu, or default for the one on PyPI (NVIDIA GPUs, macOS).
INTEL_GPU := $(shell grep -ls 0x8086 /sys/class/drm/card*/device/vendor)
PYPI_FITS := $(or $(wildcard /dev/nvidia0),$(filter Darwin,$(shell uname)))
TORCH ?= $(if $(PYPI_FITS),default,$(if $(INTEL_GPU),xpu,cpu))
TORCH_VERSION ?= 2.13.0
TEST_EXTRAS ?= dev,int8

PACKAGE := pyproject.toml setup.py $(wildcard csrc/cpu/*)

.PHONY: demo test lint doctor bench device-check sanitize install-check xe-spirv xe-check xe-runtimes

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
	$(BIN)/lightx2v-xpu doctor --full
	$(BIN)/lightx2v-xpu bench

sanitize: $(VENV)/.dev
	$(BIN)/python -m tools.cpu.sanitize $(ARGS)

install-check: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" tools/install_check.sh $(ARGS)

xe-spirv xe-check xe-runtimes: xe-%: $(VENV)/.dev
	$(BIN)/python -m tools.xe.$* $(ARGS)

# PyPI lacks the xpu and cpu builds. A mirror or folder that pip is set up with comes before PyTorch's own index.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
ifeq ($(TORCH),default)
	$(BIN)/pip install -q torch==$(TORCH_VERSION)
else
	$(BIN)/pip install -q torch==$(TORCH_VERSION)+$(TORCH) 2>/dev/null || \
	$(BIN)/pip install -q torch==$(TORCH_VERSION)+$(TORCH) --index-url https://download.pytorch.org/whl/$(TORCH)
endif
	touch $@

$(VENV)/.user: $(PACKAGE) | $(VENV)/.torch
	$(BIN)/pip install -q torch==$(TORCH_VERSION) -e .
	touch $@

# The GPU builds of torch bring their own Triton. Beside the CPU build, the tests run Triton's interpreter.
$(VENV)/.dev: $(PACKAGE) | $(VENV)/.torch
	$(BIN)/pip install -q torch==$(TORCH_VERSION) -e ".[$(TEST_EXTRAS)]" $(if $(filter cpu,$(TORCH)),"triton==3.9.*")
	touch $@ $(VENV)/.user
