PYTHON ?= python3

# pip would compile these too, and on one core. A few files elsewhere are for newer Pythons.
NEVER_IMPORTED = /tests/|/ray/(data|llm|rllib|serve)/|/playwright/async_api/

.PHONY: demo test lint bench chaos

demo: .venv-demo/ready
	.venv-demo/bin/python examples/digits.py

# The cluster tests' user can't write bytecode here, and would compile it in every process.
test: .venv/ready
	.venv/bin/python -m compileall -q src
	.venv/bin/python -m pytest -n 4 --dist loadgroup $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src
	.venv/bin/lint-imports

bench: .venv-bench/ready
	.venv-bench/bin/python -m bench $(ARGS)

chaos: .venv/ready
	.venv/bin/python -m chaos $(ARGS)

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile -r requirements-dev.txt
	.venv/bin/python -m compileall -qq -j 0 -x '$(NEVER_IMPORTED)' .venv/lib || true
	touch $@

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet -e . numpy scikit-learn
	touch $@

.venv-bench/ready: pyproject.toml bench/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet -r bench/requirements.txt
	touch $@
