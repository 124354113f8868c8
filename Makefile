PYTHON ?= python3
PYTHON313 ?= $(or $(wildcard .tools/python/bin/python3.13),3.13)

# The tests import little or nothing of these. A few files elsewhere are for newer Pythons.
UNUSED = tests|ray/(data|llm|rllib|serve)|playwright/async_api|transformers/models|torch/testing
UNUSED := $(UNUSED)|sympy/physics|databricks/sdk|debugpy|mypy|mypyc|networkx|setuptools

# They need neither torch nor a server.
FAST_TESTS = \
	$(filter-out %/test_any_order.py,$(wildcard tests/core/test_*.py)) \
	$(addprefix tests/schedulers/test_,directives.py recorded.py registry.py replies.py units.py) \
	$(addprefix tests/train/test_,arguments.py cli.py errors.py validation.py) \
	$(addprefix tests/tune/test_,schedulers.py space.py trials.py) \
	$(addprefix tests/jobs/test_,settings.py wrapper.py) \
	tests/release/test_format_1.py

# Starting, a kill and a restart, `runward run`, prepared loaders, State, and Hydra 1.3.
TORCH_TESTS = \
	$(addprefix tests/train/test_,torch.py loaders.py) \
	tests/hydra_apps/test_launcher.py::test_optunas_batches_are_one_sweep_under_one_controller \
	tests/survival/test_scripts.py::test_a_torch_script_restarts_on_a_fixed_port \
	'tests/state/test_exact.py::test_any_rank_may_die_at_any_point[3-2]' \
	'tests/state/test_loops.py::test_accumulation_is_exact_through_deaths[False]'

.PHONY: demo test test-fast test-oldest lint bench chaos

demo: .venv-demo/ready
	.venv-demo/bin/python examples/digits.py

# The cluster tests' user can't write bytecode here, and would compile it in every process.
test: .venv/ready
	.venv/bin/python -m compileall -q src
	.venv/bin/python -m pytest -n 4 --dist loadgroup -m "not campaign" $(ARGS)

# Nothing here was compiled as it was installed.
test-fast: .venv-3.13/ready
	PYTHONDONTWRITEBYTECODE= .venv-3.13/bin/python -m pytest -n 2 $(FAST_TESTS) $(ARGS)

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python -m pytest -n 2 $(TORCH_TESTS) $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src
	.venv/bin/lint-imports

bench: .venv-bench/ready
	.venv-bench/bin/python -m bench $(ARGS)

chaos: .venv/ready
	$(if $(ARGS),,.venv/bin/python -m pytest -m campaign tests/survival)
	.venv/bin/python -m chaos $(ARGS)

# uv is much the faster, but only pip's settings can lead to a CPU build of torch.
.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile --no-deps \
		$(shell grep -E '^(torch|uv)\b' requirements-dev.txt)
	.venv/bin/uv pip install --quiet --python .venv/bin/python -r requirements-dev.txt
	.venv/bin/python -m compileall -qq -j 0 -x '/($(UNUSED))/' .venv/lib || true
	touch $@

.venv-3.13/ready: .venv/ready
	.venv/bin/uv venv --quiet --clear --no-python-downloads --python $(PYTHON313) .venv-3.13
	.venv/bin/uv pip install --quiet --python .venv-3.13/bin/python \
		-e . fsspec hypothesis numpy pytest pytest-timeout pytest-xdist
	touch $@

.venv-oldest/ready: .venv/ready
	.ci/install-torch
	.venv/bin/uv venv --quiet --clear --system-site-packages \
		--python .tools/torch-oldest/bin/python .venv-oldest
	.venv/bin/uv pip install --quiet --python .venv-oldest/bin/python --resolution lowest-direct -e .
	.venv/bin/uv pip install --quiet --python .venv-oldest/bin/python \
		hydra-core==1.3.8 hydra-optuna-sweeper==1.3.0 hypothesis pandas pytest pytest-timeout pytest-xdist
	touch $@

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet --no-compile -e . numpy scikit-learn
	touch $@

.venv-bench/ready: pyproject.toml bench/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet -r bench/requirements.txt
	touch $@
