# Each target sets up .venv first. With PYTHON=/path/to/python it uses that one instead, and
# neither installs nor downloads anything. ARGS is passed on to pytest or to the benchmarks.
#
#   make bench           the benchmarks, on the GPU if there is one
#   make test            the tests; ARGS=--require-gpu fails where it would skip
#   make test-portable   the same on a GPU, built for compute capability 8.0 and its PTX alone
#   make test-emulated   the CUDA kernels' tests, on the CPU
#   make test-asan       the C code's tests under AddressSanitizer and UBSan
#   make test-bounds     corrupt calls of the CPU and emulated CUDA kernels, under AddressSanitizer
#   make test-memcheck   the GPU tests under compute-sanitizer; TOOL=synccheck picks another tool
#   make test-racecheck  one call of each pipelined kernel under compute-sanitizer's racecheck
#   make architectures   compiles a kernel of each family for 8.6, 8.9, 10.0 and 12.0
#   make lint            ruff, mypy, clang-format and clang-tidy
#   make build           the extension module, in place

ifneq ($(origin PYTHON),command line)
PYTHON := .venv/bin/python
SETUP := .venv/.installed
endif

export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))
C_FILES = $(shell find csrc tests -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.cpp')
TOOL = memcheck
KERNEL_TESTS = -k 'sm80 or sm90' -m 'not gpu and not large and not slow'
HOST_TESTS = -k 'not (sm80 or sm90 or compile or opcheck or tracing)' -m 'not gpu and not large and not slow'

.PHONY: setup build bench test test-portable test-emulated test-asan test-bounds test-memcheck \
    test-racecheck architectures lint clean

# Idle OpenMP threads would otherwise spin on the cores of the other pytest workers.
test test-portable test-emulated test-asan test-bounds: export OMP_WAIT_POLICY ?= passive

setup: $(SETUP)

build: $(SETUP)
	$(PYTHON) -m tools.extension

bench: build
	$(PYTHON) -m benchmarks $(ARGS)

test: build
	$(PYTHON) -m pytest $(ARGS)

# THINOPS_PATH=sm80 alone would run the portable kernels as they were compiled for Hopper.
test-portable: export TORCH_CUDA_ARCH_LIST = 8.0+PTX
test-portable: $(SETUP)
	$(PYTHON) -m tools.extension
	$(PYTHON) -m pytest --require-gpu $(ARGS)

test-emulated: $(SETUP)
	$(PYTHON) -m pytest --emulate $(KERNEL_TESTS) --ignore tests/test_corrupt_calls.py $(ARGS)

test-asan: $(SETUP)
	$(PYTHON) -m tools.asan $(HOST_TESTS) $(ARGS)

test-bounds: $(SETUP)
	$(PYTHON) -m tools.asan --emulate tests/test_corrupt_calls.py $(ARGS)

# Without the caching allocator every tensor is an allocation of its own, whose ends can be checked.
# torch's own scatter_add, in the references, reads past the end of an odd number of bf16.
test-memcheck: build
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $(TOOL) --error-exitcode 1 \
	    --kernel-name-exclude kns=scatter_gather $(PYTHON) -m pytest --require-gpu $(KERNEL_TESTS) $(ARGS)

test-racecheck: build
	compute-sanitizer --tool racecheck --error-exitcode 1 \
	    $(PYTHON) -m pytest --require-gpu tests/test_pipelines.py $(ARGS)

architectures: $(SETUP)
	$(PYTHON) -m tools.architectures

lint: $(SETUP)
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	@clang-format --dry-run --Werror $(C_FILES)
	$(PYTHON) -m tools.tidy

clean:
	rm -rf build dist python/*.egg-info python/thinops/*.so

# The CUDA kernels are left to `build`, which unlike pip shows its progress.
.venv/.installed: pyproject.toml
	test -x .venv/bin/pip || python3 -m venv .venv
	THINOPS_NO_CUDA=1 THINOPS_WERROR=0 $(PYTHON) -m pip install --editable '.[bench,test,lint]'
	touch $@
