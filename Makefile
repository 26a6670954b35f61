PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo test test-fast lint docs bench ablate

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/dci demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-fast: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --strict

bench: install
	$(BIN)/dci bench $(call option,data,DATA)

ablate: install
	$(BIN)/dci ablate $(call option,overlay,OVERLAY) $(call option,datasets,DATASETS) \
		$(call option,rows,ROWS) $(call option,seeds,SEEDS) $(call option,first_seed,FIRST_SEED) $(call option,data,DATA) \
		$(call option,table,TABLE) $(call option,out,OUT) $(call option,jobs,JOBS) $(call option,search,SEARCH) \
		$(call option,predictions,PREDICTIONS) $(call option,prediction_columns,PREDICTION_COLUMNS)

# make exports command-line variables, so the shell reads each value itself and no text in it is run.
option = $(if $(filter command line,$(origin $(2))),--$(1)="$$$(2)")
