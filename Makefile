PYTHON ?= python3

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
	.venv/bin/python -m pip install --quiet -r requirements-dev.txt
	touch $@

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet -e . numpy scikit-learn
	touch $@

.venv-bench/ready: pyproject.toml bench/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet -r bench/requirements.txt
	touch $@
