# Each target sets up .venv first. docs/install.md lists the variables.

PYTHON ?= python3
# `gpu` brings full TensorRT, which needs a GPU even to build. TensorRT-RTX does not.
EXTRAS ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),gpu,rtx),train,dev

RUN ?= runs/model
DATA ?= $(SHAPES)
SHAPES := runs/shapes
CHECKPOINT := $(RUN)/best.safetensors
ONNX ?= $(RUN)/model.onnx
ENGINE ?= $(RUN)/model.engine

BIN := .venv/bin
READY := .venv/ready-$(EXTRAS)
BOXWRIGHT := $(BIN)/python -m boxwright
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
PEER := .venv/opencv4
JETPACK := .venv/tensorrt-10.3

# A value as one shell word, whatever it holds, and an option that is passed only when its variable is set.
quote = '$(subst ','\'',$(patsubst ~/%,$(HOME)/%,$(1)))'
option = $(if $(2),$(1) $(call quote,$(2)))
# MODEL may be of any kind, so each target takes it only where it fits.
model_if = $(if $(filter $(1),$(suffix $(lastword $(MODEL)))),$(MODEL))
SOURCE = $(or $(MODEL),$(CHECKPOINT))
# MODEL, if it is an ONNX file that Boxwright wrote, and not someone else's.
OWN_ONNX = $(if $(call model_if,.onnx),$(if $(shell grep -sla boxwright.card -- $(call quote,$(MODEL))),$(MODEL)))
NEEDS_DATA = $(if $(filter $(SHAPES),$(DATA)),$(SHAPES)/test.json)
# With nothing to work on yet, a target first makes the steps before it.
first = test -e $(call quote,$(1)) || $(MAKE) --no-print-directory $(2) ARGS=

.PHONY: setup demo train export engine parity test test-gpu gpu-report bench
.NOTPARALLEL:

setup: $(READY)

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.[$(EXTRAS)]'
	touch $@

$(SHAPES)/test.json: | $(READY)
	$(BIN)/python -m boxwright.datasets.shapes $(SHAPES)

demo: $(READY) $(SHAPES)/test.json
	$(BOXWRIGHT) train $(SHAPES) -o runs/demo --size 160 --epochs 12 --overwrite
	$(BOXWRIGHT) export runs/demo/best.safetensors -o runs/demo/model.onnx
	$(BOXWRIGHT) engine runs/demo/model.onnx -o runs/demo/model.engine --data $(SHAPES)
	$(BOXWRIGHT) parity runs/demo/best.safetensors runs/demo/model.onnx $(SHAPES) --split test
	$(BOXWRIGHT) detect runs/demo/model.onnx $(SHAPES)/test -o runs/demo/pictures --json > runs/demo/detections.json
	$(BOXWRIGHT) eval runs/demo/model.onnx $(SHAPES) --split test
	@echo 'The pictures are in runs/demo/pictures.'

# `train` notes its data beside any checkpoint that it saves, for `export` to calibrate on.
saved_at = $$(stat -c %y -- $(call quote,$(CHECKPOINT)) 2>/dev/null)
train: $(READY) $(NEEDS_DATA)
	before=$(saved_at); $(BOXWRIGHT) train $(call quote,$(DATA)) -o $(call quote,$(RUN)) \
		$(call option,--model,$(MODEL)) $(call option,--weights,$(WEIGHTS)) \
		$(call option,--size,$(or $(SIZE),$(if $(NEEDS_DATA),160))) $(call option,--minutes,$(MINUTES)) \
		$(call option,--epochs,$(or $(EPOCHS),$(if $(MINUTES),,$(if $(NEEDS_DATA),12)))) $(ARGS); status=$$?; \
		test "$$before" = "$(saved_at)" || realpath -- $(call quote,$(DATA)) > $(call quote,$(CHECKPOINT).data); exit $$status

# An export that fails for one unreadable image has still written its file.
NEXT_SOURCE = $(call quote,$(ONNX).source.next)
note_source = if test $(call quote,$(ONNX)) -nt $(NEXT_SOURCE); then mv -- $(NEXT_SOURCE) $(call quote,$(ONNX).source); \
	else rm -- $(NEXT_SOURCE); fi
# Without CALIBRATION or DATA, it is what the model was trained on, unless the model is newer than that note.
GIVEN_IMAGES = $(or $(CALIBRATION),$(if $(filter-out fp32,$(PRECISION)),$(if $(filter file,$(origin DATA)),,$(DATA))))
find_images = $(if $(GIVEN_IMAGES),images=$(call quote,$(GIVEN_IMAGES)),images=$(if $(filter-out fp32,$(PRECISION)),$$( \
	test $(call quote,$(SOURCE)) -nt $(call quote,$(SOURCE).data) || cat -- $(call quote,$(SOURCE).data) 2>/dev/null)))
export: $(READY)
	@$(if $(MODEL),,$(call first,$(CHECKPOINT),train))
	@mkdir -p "$$(dirname -- $(call quote,$(ONNX)))"; printf %s $(call quote,$(SOURCE)) > $(NEXT_SOURCE)
	$(find_images); $(BOXWRIGHT) export $(call quote,$(SOURCE)) -o $(call quote,$(ONNX)) \
		$(call option,--weights,$(if $(call model_if,.cfg),$(WEIGHTS))) $(call option,--names,$(NAMES)) \
		$(call option,--size,$(SIZE)) $(call option,--precision,$(PRECISION)) \
		$${images:+--calibration "$$images"} $(ARGS) \
		|| { $(note_source); exit 2; }
	@$(note_source)

# `export` notes beside ONNX what it was made from. Later targets export first if there is no ONNX, or if it is not
# MODEL's. They stop at one that is out of date, as only the user knows the options that it was exported with.
MADE_FROM = $(shell cat -- $(call quote,$(ONNX).source) 2>/dev/null)
CURRENT = $(or $(MODEL),$(MADE_FROM),$(CHECKPOINT))
OF_MODEL = $(if $(MODEL),$(if $(MADE_FROM)$(filter file,$(origin ONNX)),-a $(call quote,$(MADE_FROM)) = $(call quote,$(MODEL))))
define fresh_onnx
test -e $(call quote,$(ONNX)) $(OF_MODEL) || $(MAKE) --no-print-directory export ARGS=
for source in $(call quote,$(CURRENT)) $(call quote,$(SOURCE)); do test ! "$$source" -nt $(call quote,$(ONNX)) || \
	{ echo "$$source is newer than" $(call quote,$(ONNX))": run 'make export' again." >&2; exit 2; }; done
endef

engine: $(READY)
	@$(if $(OWN_ONNX),,$(fresh_onnx))
	$(BOXWRIGHT) engine $(call quote,$(or $(OWN_ONNX),$(ONNX))) -o $(call quote,$(ENGINE)) \
		$(call option,--mode,$(MODE)) $(if $(NEEDS_DATA),,$(call option,--data,$(DATA))) $(ARGS)

# MODEL is the model under test if it is exported, and otherwise the reference.
TESTED = $(or $(OWN_ONNX),$(call model_if,.engine .plan .trt))
parity: $(READY) $(NEEDS_DATA)
	@$(if $(TESTED),,$(fresh_onnx))
	$(BOXWRIGHT) parity $(call quote,$(or $(REFERENCE),$(if $(TESTED),$(or $(MADE_FROM),$(CHECKPOINT)),$(CURRENT)))) \
		$(call quote,$(or $(TESTED),$(ONNX))) $(call quote,$(DATA)) \
		$(call option,--weights,$(WEIGHTS)) $(call option,--names,$(NAMES)) $(call option,--split,$(SPLIT)) $(ARGS)

# A process has the simulated device or has not, so there are two runs. ARGS may select nothing in one (status 5).
TEST_MODELS := .pytest_cache/models
OR_NONE_SELECTED = $(if $(ARGS),|| test $$? = 5)
test: $(READY) $(PEER)/ready $(JETPACK)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	rm -rf $(TEST_MODELS)
	$(PYTEST) -m 'not gpu' --models=$(TEST_MODELS) $(ARGS) $(OR_NONE_SELECTED)
	$(PYTEST) -m 'gpu and not long' --simulate --models=$(TEST_MODELS) $(ARGS) $(OR_NONE_SELECTED)

test-gpu: $(READY)
	$(PYTEST) -m gpu $(if $(filter-out 0,$(SIMULATE)),--simulate) $(ARGS)

gpu-report: $(READY)
	$(BIN)/python -m benchmarks.gpu_report $(ARGS)

# OpenCV 5 has no Darknet importer, so that peer gets an environment of its own.
$(PEER)/ready: | $(READY)
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install 'opencv-python-headless<5'
	touch $@

# JetPack 6's Python bindings, for the plugin's tests. PyPI lacks 10.3's library, so they run on 10.16's.
# They have no wheel past Python 3.12, where that one test skips.
$(JETPACK)/ready: | $(READY)
	-$(BIN)/pip install --target $(JETPACK) --no-deps tensorrt-lean-cu12-bindings==10.3.0 tensorrt-lean-cu12-libs==10.16.1.11
	mkdir -p $(JETPACK) && touch $@

bench: $(READY) $(PEER)/ready
	$(BIN)/python -m benchmarks --opencv-python $(PEER)/bin/python $(call option,--cfg,$(MODEL)) $(ARGS)
