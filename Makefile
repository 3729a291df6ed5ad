# Each target works in a virtual environment that it makes, and installs only what is out of date.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch>=2.11,<2.15

BIN := $(VENV)/bin
SOURCES := setup.py pyproject.toml $(shell find build_support csrc torchops -type f \
	\( -name '*.py' -o -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \))
# torch.compile and the build look for ninja on PATH.
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test stress sanitize-cpu sanitize-cuda bench lint clean

demo: $(VENV)/torchops.done
	$(BIN)/python examples/digits.py

test: $(VENV)/torchops.done
	$(BIN)/python -m pytest $(ARGS)

stress: $(VENV)/torchops.done
	$(BIN)/python -m pytest --stress -m stress $(ARGS)

sanitize-cpu: $(VENV)/tools.done
	scripts/sanitize_cpu.sh $(ARGS)

sanitize-cuda: $(VENV)/torchops.done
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

$(VENV)/tools.done: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' -r requirements-dev.txt
	touch $@

# Without isolation, the objects in build/ stay valid from one install to the next.
$(VENV)/torchops.done: $(VENV)/tools.done $(SOURCES)
	@echo "Compiling torchops, which takes a few minutes the first time"
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --force-reinstall .
	$(BIN)/python -m torchops
	touch $@
