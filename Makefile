# Each target makes its own virtual environment, so only Python 3.11+ and make are needed.
PYTHON ?= python3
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
	.venv/bin/python benchmarks/speed.py
	.venv/bin/python benchmarks/replay.py

scores: .venv/.dev
	.venv/bin/python benchmarks/scores.py

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.base: $(PINS) | .venv/bin/pip
	.venv/bin/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev .venv/.benchmarks: .venv/.%: $(PINS) | .venv/bin/pip
	.venv/bin/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
