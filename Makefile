PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-engine gpu-check lint

demo: .venv/installed
	$(BIN)/python grpo_multiturn_sql.py

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

test-engine: .venv-engine/installed
	OMP_NUM_THREADS=1 .venv-engine/bin/python -m pytest tests/engine

gpu-check: .venv/installed
	$(BIN)/python -m pytest tests/test_cuda.py
	$(BIN)/python -m benchmark.gpu_check

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

.venv-engine/installed: tests/engine/requirements.txt
	test -x .venv-engine/bin/python || $(PYTHON) -m venv .venv-engine
	.venv-engine/bin/python -m pip install --no-deps -r $<
	touch $@
