# Each target works in a virtual environment that it makes, and installs only what it needs.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch>=2.11

SHELL := bash
.SHELLFLAGS := -o pipefail -c
BIN := $(VENV)/bin
SOURCES := setup.py pyproject.toml $(shell find build_support csrc torchops -type f \
	\( -name '*.py' -o -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \))
# torch.compile and the build look for ninja on PATH.
export PATH := $(abspath $(BIN)):$(PATH)

# A worker for each core, which leaves none for PyTorch's own threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n logical --maxprocesses 16 --dist worksteal
# Naming the installed torch keeps another package from replacing it.
INSTALL_BESIDE_TORCH = $(BIN)/pip install --quiet "$$($(BIN)/pip freeze | grep '^torch[= ]')"

.PHONY: demo test test-all test-slow stress sanitize-cpu sanitize-cuda bench lint clean

demo: $(VENV)/demo.done $(VENV)/torchops.done
	$(BIN)/python examples/digits.py

test: $(VENV)/tools.done $(VENV)/torchops.done
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(VENV)/tools.done $(VENV)/torchops.done
	$(PYTEST) -m slow $(ARGS)

test-all: test test-slow

stress: $(VENV)/tools.done $(VENV)/torchops.done
	$(BIN)/python -m pytest --stress -m stress $(ARGS)

sanitize-cpu: $(VENV)/tools.done
	scripts/sanitize_cpu.sh $(ARGS)

sanitize-cuda: $(VENV)/tools.done $(VENV)/torchops.done
	scripts/sanitize_cuda.sh $(ARGS)

bench: $(VENV)/torchops.done
	$(BIN)/python -m bench $(ARGS)

lint: $(VENV)/tools.done
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(filter csrc/%,$(SOURCES))
	$(BIN)/mypy

clean:
	rm -rf build torchops.egg-info torchops/build.json torchops/include torchops/*.so $(VENV)/torchops.done

$(VENV)/torch.done:
	@echo "Installing torch in $(VENV)"
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install '$(TORCH)' 'setuptools>=70.1' ninja numpy
	touch $@

$(VENV)/demo.done: $(VENV)/torch.done
	@echo "Installing torchvision and scikit-learn, which have the demo's network and data"
	$(INSTALL_BESIDE_TORCH) torchvision scikit-learn
	touch $@

$(VENV)/tools.done: $(VENV)/torch.done requirements-dev.txt
	@echo "Installing what the tests need"
	$(INSTALL_BESIDE_TORCH) -r requirements-dev.txt
	touch $@

# Without isolation, the objects in build/ stay valid from one install to the next. Only a verbose
# pip passes on the build's progress, which is picked out of its log.
$(VENV)/torchops.done: $(VENV)/torch.done $(SOURCES)
	@echo "Compiling torchops; the log is $(VENV)/torchops.log"
	@$(BIN)/pip install --verbose --no-build-isolation --no-deps --force-reinstall . 2>&1 \
		| tee $(VENV)/torchops.log | sed -un 's/^ *torchops: /  /p' \
		|| { grep -B2 -A8 'error' $(VENV)/torchops.log | cut -c-300 | head -n 60; exit 1; }
	$(BIN)/python -m torchops
	touch $@
