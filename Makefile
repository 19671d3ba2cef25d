# The first Python that is 3.14 or later. The second directory is for pyenv, whose python3 is the system's or an error
# here if the version in .python-version is not installed, and its default version elsewhere.
PYTHON ?= "$(or $(shell for directory in . /; do cd $$directory; for name in python3 python3.14 python3.15; do \
	$$name -c 'import sys; assert sys.version_info >= (3, 14); print(sys.executable)' 2>/dev/null && exit; \
	done; done),$(error Rachel needs Python 3.14 or later. Name it with PYTHON=/path/to/python3))"

.PHONY: demo test test-slow lint bench bench-learning

demo: .venv/.demo
	.venv/bin/rachel train cards

test: .venv/.test .venv-node/.ready
	.venv/bin/python -m pytest -n auto -q -rfEs -m "not slow"

test-slow: .venv/.test .venv-node/.ready
	.venv/bin/python -m pytest -n auto -q -rfEs -m slow

lint: .venv/.lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# These two variables select an older OpenBLAS kernel, which halves the speed of Rachel and of its peers.
BENCH = env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE .venv-bench/bin/python -m

bench: .venv-bench/.ready
	$(BENCH) benchmarks.speed $(ONLY)

bench-learning: .venv-bench/.ready
	$(BENCH) benchmarks.learning $(ONLY)

.venv/bin/python .venv-bench/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

.venv/.demo: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv/.test .venv/.lint: .venv/.%: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@

# For the test of the docs' JavaScript player, which needs Node.js 26. Without npm, that test is skipped.
.venv-node/.ready: Makefile
	-npm install --silent --prefix $(@D) --no-package-lock --ignore-scripts onnxruntime-web@^1.31.1 && touch $@

# bettermdptools pins a Gymnasium and a NumPy that are too old for the rest, and runs well on today's.
.venv-bench/.ready: pyproject.toml benchmarks/requirements.txt | .venv-bench/bin/python
	.venv-bench/bin/python -m pip install --quiet --editable . --requirement benchmarks/requirements.txt
	.venv-bench/bin/python -m pip install --quiet --no-deps bettermdptools==0.11.0
	touch $@
