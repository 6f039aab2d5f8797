# Every target sets up what it needs in a venv here, and builds what changed.
#   TORCH=torch==2.13.0  another torch, in a venv of its own; further words go to pip
#   PYTHON=python3.12    the interpreter that a new venv is made with
#   ARGS='-k softmax'    passed on to the example, pytest, the fuzzer, the benchmarks or gpu-check

PYTHON ?= python3
ifeq ($(strip $(TORCH)),)
  VENV ?= .venv
  requirements := torch>=2.11
  # torchvision fits a single build of torch, so a chosen torch gets it only by naming it in TORCH.
  test_extras := test,test-transformers,torchvision
else
  spelled := $(subst >,gt,$(subst <,lt,$(subst ==,-,$(notdir $(TORCH)))))
  VENV ?= .venv-$(shell printf %s '$(spelled)' | tr -cs 'A-Za-z0-9.+' -)
  requirements := $(TORCH)
  test_extras := test,test-transformers
endif

library_extras := liger,fla,bitsandbytes,spmd-types
# The extra is read as text, since installing it with the project would need torch and a build.
docs_packages = $(shell sed -n 's/^docs = \[\(.*\)\]$$/\1/p' pyproject.toml | tr -d ,)

# Installs skip compiling to bytecode, so Python must be free to cache what it imports. Otherwise
# every process that the tests start would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

python := $(VENV)/bin/python
# Naming torch in every install keeps other packages from replacing it.
install := $(python) -m pip install --no-compile $(foreach word,$(requirements),'$(word)')
install_project := $(install) --quiet --no-build-isolation --editable
activate := PATH="$$(cd $(VENV) && pwd)/bin:$$PATH"
cpp_files = $(shell find $(wildcard csrc tests examples benchmarks dtensor_rules/include) \
	-name build -prune -o -type f \( -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' \) -print)

.PHONY: test-models test-libraries test-torch-scatter test-transformers
.PHONY: help demo test test-install lint format docs fuzz bench gpu-check build compile venv tools clean
.NOTPARALLEL:

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1:/p' Makefile | awk -F: '{printf "make %-20s%s\n", $$1, $$2}'

demo: build ## train a small Llama for a minute, on all GPUs or on 2 CPU ranks
	ranks=$$(PYTHONPATH=examples $(python) -c 'import common.job as j; print(j.usable_gpus() or 2)') && \
	$(activate) OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} GLOO_SOCKET_IFNAME=lo \
	$(python) -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
		--nproc-per-node $$ranks examples/train_llama.py --seconds 60 $(ARGS)

test: compile $(VENV)/.test ## run the tests
	$(activate) $(python) -m pytest $(ARGS)

# Triton reads the variable as it is imported, so these tests need a process of their own.
test-libraries: compile $(VENV)/.libraries ## test with Liger, fla, bitsandbytes and spmd_types
	$(activate) TRITON_INTERPRET=$${TRITON_INTERPRET:-1} $(python) -m pytest tests/libraries $(ARGS)

test-transformers: compile $(VENV)/.test ## test fuse with every causal model of transformers
	$(activate) ALL_MODEL_TYPES=1 $(python) -m pytest -s tests/contrib/test_transformers_types.py $(ARGS)

test-models: compile $(VENV)/.test ## survey models of transformers and torchvision, and run them on 2 ranks
	$(activate) $(python) -m benchmarks.models $(ARGS)

test-install: compile $(VENV)/.install-test ## install in four ways, and train outside the checkout
	$(activate) $(python) -m pytest tests/install $(ARGS)

test-torch-scatter: build $(VENV)/.test ## compile torch_scatter (slow), and test its repaired ops
	$(activate) $(install) --no-build-isolation torch-scatter==2.1.2
	$(activate) $(python) -m pytest tests/contrib/test_torch_scatter.py $(ARGS)

lint: compile $(VENV)/.lint ## run ruff, mypy, clang-format and clang-tidy
	$(python) -m ruff check
	$(python) -m ruff format --check
	@$(VENV)/bin/clang-format --dry-run --Werror $(cpp_files)
	$(python) -m mypy
	@$(activate) $(python) -m build_support.tidy $(cpp_files)

format: $(VENV)/.lint ## format the Python and the C++
	$(python) -m ruff check --select I --fix
	$(python) -m ruff format
	@$(VENV)/bin/clang-format -i $(cpp_files)

docs: $(VENV)/.docs ## build the manual into build/site; needs no torch
	$(python) -m mkdocs build --strict

fuzz: $(VENV)/.torch ## fuzz the rule parser under ASan and UBSan (needs clang)
	$(activate) $(python) tests/cpp/fuzz.py $(ARGS)

bench: build ## run the benchmarks; ARGS=--help lists them
	$(activate) $(python) -m benchmarks $(ARGS)

gpu-check: ## test on GPUs with PYTHON's own torch; ARGS=--help lists the stages
	$(PYTHON) tests/gpu_check.py $(ARGS)

build: compile $(VENV)/.project ## build the extension, and install it into the venv as editable

# Ahead of pip, which would hide the build's progress.
compile: $(VENV)/.torch
	@$(python) setup.py --quiet build_ext --inplace

venv: $(VENV)/.torch ## make the venv, with torch and nothing built

tools: compile ## build, and install all that the tests, the linters and the manual need at once
	$(install_project) '.[lint,docs,$(test_extras),$(library_extras)]'
	@touch $(addprefix $(VENV)/.,project test lint docs libraries)

clean: ## remove what was built, and keep the venvs
	rm -rf build dist dtensor_rules/_lib

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
		{ echo "$(PYTHON) is not Python 3.10 or newer; pass another as PYTHON=" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.docs: pyproject.toml | $(VENV)/bin/pip
	$(python) -m pip install --no-compile --quiet $(docs_packages)
	@touch $@

$(VENV)/.torch: | $(VENV)/bin/pip
	$(install) 'setuptools>=77' ninja
	@touch $@

$(VENV)/.project: extras :=
$(VENV)/.test: extras := [$(test_extras)]
$(VENV)/.libraries: extras := [test,transformers,$(library_extras)]
$(VENV)/.install-test: extras := [test]
$(VENV)/.lint: extras := [lint,test,transformers]
$(addprefix $(VENV)/.,project test libraries install-test lint): pyproject.toml $(VENV)/.torch
	$(install_project) '.$(extras)'
	@touch $@
