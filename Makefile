PYTHON ?= python3

# uv installs the versions in uv.lock, and finds the interpreter that .python-version names.
UV_VERSION := 0.14.1
UV := .venv-uv/bin/uv
UV_READY := .venv-uv/.installed-$(UV_VERSION)
READY := $(UV_READY) .venv-uv/.kernels
RUN := $(UV) run --locked

# uv installs no bytecode. Unless Python caches it, every process compiles torch's source again.
unexport PYTHONDONTWRITEBYTECODE

# One worker per core, each with one thread. A worker runs whole files, so each fixture is built
# once, and the files start in the order that tests/conftest.py gives them.
PYTEST := OMP_NUM_THREADS=1 $(RUN) --group test pytest --numprocesses auto --maxprocesses 8 \
	--dist loadfile --no-loadscope-reorder

# k2, KenLM and the peer decoders need Python 3.11, so they have an environment of their own.
K2_PROJECT := tests/k2_environment
K2_SYNC := UV_PROJECT_ENVIRONMENT="$(CURDIR)/.venv-k2" $(UV) sync --project $(K2_PROJECT) \
	--locked --inexact --no-install-package k2
K2_RUN := PYTHONPATH="$(CURDIR):$(CURDIR)/$(K2_PROJECT)" NUMBA_CACHE_DIR="$(CURDIR)/.venv-k2/numba" \
	.venv-k2/bin/python
K2_TESTS = $(shell grep -lE "mark\.(k2|kenlm)" tests/*/test_*.py)

.PHONY: demo test quick test-k2 lint docs bench install install-k2 upgrade

demo: $(READY)
	$(RUN) lfmmi-train recipe=demo out=runs/demo

test: $(READY)
	$(PYTEST)

quick: $(READY)
	$(PYTEST) -m "not slow"

# The import comes first, because without these libraries their tests would skip rather than fail.
test-k2: install-k2
	$(K2_RUN) -c "import k2, kenlm"
	$(K2_RUN) -m pytest -m "k2 or kenlm" $(K2_TESTS)

lint: $(UV_READY)
	$(RUN) --group lint ruff format --check
	$(RUN) --group lint ruff check
	$(RUN) --group lint --group test mypy

# It starts afresh, because Sphinx warns only of the pages that it reads again.
docs: $(UV_READY)
	rm -rf build/docs
	$(RUN) --group docs sphinx-build --quiet --fail-on-warning --conf-dir docs . build/docs

# real_speech.py stores the network's scores, which the old torch of real_decoding.py cannot compute.
bench: install-k2
	$(K2_SYNC) --group bench
	set -e; for name in ctc loss sizes features corpus_size callback decoding real_speech lm_scale transcript_errors word_confidence decoder_confidence early_exit wake_phrases neural_rescoring; do $(RUN) --group bench benchmarks/$$name.py; done
	set -e; for name in real_decoding large_lm k2_loss k2_decoding; do $(K2_RUN) benchmarks/$$name.py; done

install: $(READY)
	$(UV) sync --locked --inexact --group test --group lint --group docs

install-k2: $(READY)
	$(K2_SYNC)
	$(UV) pip install --python .venv-k2 --no-deps --require-hashes --requirement $(K2_PROJECT)/k2-wheel.txt

upgrade: $(UV_READY)
	$(UV) lock --upgrade
	$(UV) lock --upgrade --project $(K2_PROJECT)

$(UV_READY):
	$(PYTHON) -m venv --clear .venv-uv
	.venv-uv/bin/pip install --quiet uv==$(UV_VERSION)
	touch $@

# Numba recompiles a kernel when its own file changes, but not when a helper's file does.
KERNELS := $(shell grep -rlE --include="*.py" "compile_(kernel|subroutine|\w+_helper)|define_intrinsic" lfmmi_plugin)

.venv-uv/.kernels: $(KERNELS) | $(UV_READY)
	find lfmmi_plugin -name "*.nb[ic]" -delete
	rm -rf .venv-k2/numba
	touch $@

# These use $(PYTHON) as it is, which needs only torch, Triton, NumPy, Numba and pytest.
# pyproject.toml's warning filters would import Lightning.
.PHONY: test-gpu bench-gpu

test-gpu:
	$(PYTHON) -m pytest tests --triton --override-ini filterwarnings=

bench-gpu:
	PYTHONPATH=. $(PYTHON) benchmarks/gpu.py
