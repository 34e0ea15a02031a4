# Each target sets up all that it needs under .venv and .tox. Python 3.11 or newer must be on PATH.
PYTHON ?= python3
MODEL ?= sentence-transformers/all-MiniLM-L6-v2
BIN := .venv/bin

.PHONY: demo test matrix

demo: .venv/demo-installed
	$(BIN)/phisdk devices
	$(BIN)/phisdk run $(MODEL) --place sim
	$(BIN)/phisdk run $(MODEL) --place cc --compile
	$(BIN)/phisdk run $(MODEL) --place gpu_interp
	@if $(BIN)/phisdk explain add --place gpu >/dev/null 2>&1; then \
		$(BIN)/phisdk run $(MODEL) --place gpu; else echo "No GPU here: skipping --place gpu."; fi

test: $(BIN)/tox
	$(BIN)/tox run -m quick

matrix: $(BIN)/tox
	$(BIN)/tox run

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(BIN)/tox: | $(BIN)/pip
	$(BIN)/pip install --quiet "tox>=4.20"

.venv/demo-installed: pyproject.toml requirements/torch.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement requirements/torch.txt --editable ".[all]"
	touch $@
