# Every target sets up .venv by itself. EXTRAS=test,lint,torch adds the tests that need PyTorch.
PYTHON ?= python3
EXTRAS ?= test,lint
BIN := .venv/bin
comma := ,
RUNTIME := .venv/.installed
DEVELOPMENT := .venv/.installed-$(subst $(comma),-,$(EXTRAS))

.PHONY: run test lint develop clean

run: $(RUNTIME)
	$(BIN)/netdev show
	$(BIN)/netdev topo
	$(BIN)/netdev plan
	$(BIN)/netdev bench --seconds 0.2

test: develop
	$(BIN)/pytest -q

lint: develop
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

develop: $(DEVELOPMENT)

clean:
	rm -rf .venv dist

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(RUNTIME): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(DEVELOPMENT): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@ $(RUNTIME)
