PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/edgecdl demo

# Many tests wait for disks and servers, so two cores keep three processes busy.
test: .venv/installed .venv/runtimes/installed .venv/servers/installed
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --editable '.[host,cpu,dev]'
	touch $@

# Other runtimes, for the tests that run under them. Builds of ONNX Runtime cannot share a venv,
# and OpenVINO would compete for `auto` in every test.
.venv/runtimes/installed: | .venv/installed
	mkdir -p $(@D)
	$(BIN)/pip install --target $(@D)/oldest --no-deps \
		'onnxruntime==1.17.3; python_version < "3.13"' 'numpy==1.26.4; python_version < "3.13"'
	$(BIN)/pip install --target $(@D)/gpu --no-deps 'onnxruntime-gpu; platform_machine == "x86_64"'
	$(BIN)/pip install --target $(@D)/openvino --no-compile --no-deps openvino openvino-telemetry
	touch $@

# A real RTSP server and a real S3 server. Without micromamba, their tests skip and say so.
.venv/servers/installed: | .venv/installed
	if command -v micromamba; then \
		micromamba create --yes --quiet --prefix "$(abspath $(@D))" --channel conda-forge \
			mediamtx seaweedfs && touch $@; \
	fi
