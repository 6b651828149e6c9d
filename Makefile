# Needs only Python 3.11 or later, make and a C compiler. Everything goes into .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
SOURCES := pyproject.toml setup.py _scan/_scan.pyx _scan/kernel.c _scan/lines.c $(wildcard _scan/*.h)

.PHONY: install demo test test-release test-clusters test-slurm test-ssh test-galaxy test-front-ends soak bench fuzz fuzz-scanner lint format clean

install: .venv/installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

demo: install
	rm -rf examples/demo/.asyncrunner
	cd examples/demo && PATH="$(BIN):$$PATH" asyncrunner run jobs.yaml
	@echo
	cd examples/demo && PATH="$(BIN):$$PATH" asyncrunner explain assemble

# The tests start the command hundreds of times, so it needs its bytecode even where Python may not write any.
# They also wait much, so four processes suit two cores.
test: install
	$(BIN)/python -m compileall -q asyncrunner
	$(BIN)/pytest --numprocesses=4 --dist=worksteal $(ARGS)

# As root, on Debian 12. The tests start the clusters and stop them. They mostly wait, so two groups run side by side.
test-clusters: install
ifdef ARGS
	$(BIN)/pytest -m cluster $(ARGS)
else
	$(MAKE) --jobs=2 --output-sync --keep-going cluster-group-slurm cluster-group-others cluster-group-site cluster-group-postgres
	$(MAKE) cluster-group-together cluster-group-guides test-ssh
endif

# SLURM=22.05, 24.11 or 26.05 picks the version, here and above.
test-slurm: install
	$(MAKE) --jobs=2 --output-sync --keep-going cluster-group-slurm cluster-group-site

# Logins and ssh configs. Then the client and the login shell that the other tests do not have.
test-ssh: install cluster-group-ssh
	CLIENT=openssh LOGIN_SHELL=tcsh $(BIN)/pytest -m cluster --group=slurm -p no:cacheprovider \
		-k 'not bundles' tests/test_contract.py tests/clusters/test_slurm_outages.py

# Likewise. Galaxy gets an environment of its own, about 1 GB, which is kept for the next run.
test-galaxy: install cluster-group-galaxy

# Likewise. Snakemake, submitit and our wheel get an environment of their own, which is kept too.
test-front-ends: install cluster-group-front-ends

test-release: install
	$(BIN)/pytest -m release $(ARGS)

soak: install
	$(BIN)/pytest -m soak --verbose --durations=0 $(ARGS)

cluster-group-%:
	$(BIN)/pytest -m cluster --group=$* -p no:cacheprovider

bench: install build/snakemake/installed build/release/installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

# Apart, since it would hold back the SQLAlchemy that we run on.
build/snakemake/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check snakemake snakemake-executor-plugin-slurm
	touch $@

# Release 0.1.0, from this repository's history, for the upgrade test and the benchmarks.
build/release/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check 'git+file://$(CURDIR)@3797b6c'
	touch $@

FUZZ_SECONDS ?= 30
PARSERS := conditions quantities slurm htcondor_ads event_log kubernetes job_conf config jobs directives sbatch_lines dependencies sheets
fuzz: $(PARSERS:%=fuzz-%) fuzz-scanner

fuzz-%: install
	$(BIN)/python -m pip install --quiet --disable-pip-version-check atheris
	$(BIN)/python -m tests.fuzz $* build/fuzzing/$* -max_total_time=$(FUZZ_SECONDS)

# Needs clang with libFuzzer.
fuzz-scanner:
	mkdir -p build/corpus
	clang -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all _scan/check.c _scan/kernel.c _scan/lines.c -o build/fuzz
	build/fuzz build/corpus -max_len=10000 -len_control=0 -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: install
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

clean:
	rm -rf .venv build *.egg-info asyncrunner/*.so _scan/_scan.c examples/demo/.asyncrunner
