# Each target makes its own virtual environment, so only Python 3.11+ and make are needed.
PYTHON ?= python3
# Compiling all of PyTorch at install takes a minute. Let Python keep just what it imports.
PIP = .venv/bin/pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
PINS = pyproject.toml constraints.txt

.PHONY: demo test speed scores

demo: .venv/.base
	.venv/bin/rollwright train ppo CartPole-v1

test: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/pytest -n auto --maxprocesses 4 --dist worksteal

speed: .venv/.benchmarks
	$(PIP) --no-deps slimevolleygym
	.venv/bin/python benchmarks/speed.py
	.venv/bin/python benchmarks/slime.py
	.venv/bin/python benchmarks/changepoints.py
	.venv/bin/python benchmarks/replay.py
	.venv/bin/python benchmarks/seeds.py
	.venv/bin/python benchmarks/report.py

scores: .venv/.dev
	.venv/bin/python benchmarks/scores.py
	.venv/bin/python benchmarks/research.py
	.venv/bin/python benchmarks/regimes.py
	.venv/bin/python benchmarks/skills.py

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.base: $(PINS) | .venv/bin/pip
	$(PIP) --editable .
	touch $@

.venv/.dev .venv/.benchmarks: .venv/.%: $(PINS) | .venv/bin/pip
	$(PIP) uv torch # pip's own settings may offer a smaller PyTorch
	.venv/bin/uv pip install --quiet --python .venv --constraint constraints.txt --editable ".[$*]" \
		|| $(PIP) --editable ".[$*]"
	touch $@
