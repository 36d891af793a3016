# Each target makes its own virtual environment, so only Python 3.11+, make and a C++ compiler are needed.
PYTHON ?= python3
VENV = .venv$(addprefix -,$(filter-out python3,$(notdir $(PYTHON))))
BIN = $(VENV)/bin
PINS = pyproject.toml constraints.txt
# Compiling all of PyTorch at install takes a minute. Let Python keep just what it imports.
PIP = $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# Does nothing unless the C++ has changed.
KERNELS = $(BIN)/python -P src/rollwright/kernels/build.py
unexport PYTHONDONTWRITEBYTECODE
# The Pythons that `make installs` tries, the oldest first.
PYTHONS ?= python3.11 python3.13

.PHONY: demo dev test lint pytest docs learning installs faults speed scores

demo: $(VENV)/.base
	-$(KERNELS)
	$(BIN)/rollwright train ppo CartPole-v1

dev: $(VENV)/.dev
	$(KERNELS)

# Side by side, since each check alone would leave a core idle.
test: dev
	$(MAKE) --no-print-directory --jobs 2 --keep-going pytest lint docs

pytest: dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

learning: dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m long

installs: $(VENV)/.dev
	$(BIN)/python .ci/installs.py $(PYTHONS)

faults: dev
	$(BIN)/python benchmarks/kills.py
	$(BIN)/python benchmarks/fuzz.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/changes.py

speed: $(VENV)/.benchmarks
	$(KERNELS)
	$(PIP) --no-deps slimevolleygym
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/slime.py
	$(BIN)/python benchmarks/changepoints.py
	$(BIN)/python benchmarks/replay.py
	$(BIN)/python benchmarks/seeds.py
	$(BIN)/python benchmarks/report.py

scores: dev
	$(BIN)/python benchmarks/scores.py
	$(BIN)/python benchmarks/objectives.py
	$(BIN)/python benchmarks/atari.py
	$(BIN)/python benchmarks/research.py
	$(BIN)/python benchmarks/agents.py
	$(BIN)/python benchmarks/exploration.py
	$(BIN)/python benchmarks/regimes.py
	$(BIN)/python benchmarks/teams.py
	$(BIN)/python benchmarks/suites.py
	$(BIN)/python benchmarks/intervals.py
	$(BIN)/python benchmarks/skills.py
	$(BIN)/python benchmarks/vision.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: $(PINS) | $(BIN)/pip
	$(PIP) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.benchmarks: $(VENV)/.%: $(PINS) | $(BIN)/pip
	$(PIP) uv torch # pip's own settings may offer a smaller PyTorch
	$(BIN)/uv pip install --quiet --python $(VENV) --constraint constraints.txt --editable ".[$*]" \
		|| $(PIP) --editable ".[$*]"
	$(BIN)/pip uninstall --quiet --yes pygame pygame-ce # Craftax brings the one, over the other
	$(PIP) pygame-ce
	touch $@
