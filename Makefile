PYTHON ?= python3
BIN := .venv/bin
# The tests' models are too small to gain from threads, so each core runs its own files.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: install demo test test-slow test-lowest

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: install
	$(BIN)/pair demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST)

test-slow: install
	$(PYTEST) -m slow

# The lowest versions that pyproject.toml allows, in an environment of their own. Gradio needs newer ones.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet -c constraints-lowest.txt -e ".[finetune]" \
		anthropic cohere hypothesis pytest tensorboard
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest --ignore tests/ui $(TESTS)
