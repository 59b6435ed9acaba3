# `make help` lists the targets and the variables that are worth setting.

BUILD ?= build$(if $(filter-out cpu,$(DEVICE)),/vulkan)
HEADER_DIR ?= .
DEPS_DIR ?= $(BUILD)/deps
TESTS ?= $(wildcard tests/*.cpp tests/programs/*.cpp)
JOBS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
CLANG_FORMAT ?= clang-format
DEVICE ?= cpu

WARNINGS = -Wall -Wextra -Wpedantic -Wshadow -Wconversion
DEVICE_FLAGS = $(if $(filter-out cpu,$(DEVICE)),-DNABLA_VULKAN)
DEPS_INCLUDE = -isystem $(DEPS_DIR)/include
# With SEPARATE=1 the examples and the programs in the docs share one copy of the library.
IMPLEMENTATION = $(if $(SEPARATE),$(BUILD)/implementation.o)
USE_IMPLEMENTATION = $(if $(SEPARATE),-DNABLA_SEPARATE $(IMPLEMENTATION))
# What every compilation depends on: xsimd and doctest, and the compiler and flags in force.
DEPS = $(DEPS_DIR)/installed $(BUILD)/compiler.setting

# $(call compile,OPTIMIZATION): the user's CXXFLAGS come later, so they win.
compile = $(CXX) -std=c++17 $(1) -pthread $(WARNINGS) -I$(HEADER_DIR) $(DEPS_INCLUDE) $(DEVICE_FLAGS) $(CPPFLAGS) $(CXXFLAGS) -MMD -MP
# $(call run_each,PROGRAMS): one at a time, so that their output does not mix.
run_each = for program in $(1); do echo "$$program"; "$$program" || exit 1; done

UNIT_SOURCES = $(sort $(filter-out tests/main.cpp tests/programs/%,$(TESTS)))
UNIT_OBJECTS = $(addprefix $(BUILD)/tests/,unit1.o unit2.o main.o)
VULKAN_OBJECTS = $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard tests/vulkan/test_*.cpp))
TEST_PROGRAMS = $(patsubst %.cpp,$(BUILD)/%,$(filter tests/programs/%,$(TESTS)))
# These need packages and files that the others do not, so they have targets of their own.
REAL_MODELS = $(BUILD)/examples/resnet18 $(BUILD)/examples/fashion
EXAMPLES = $(filter-out $(REAL_MODELS),$(patsubst %.cpp,$(BUILD)/%,$(wildcard examples/*.cpp)))
DEMO = $(BUILD)/examples/digits
ILLUSTRATED = $(addprefix $(BUILD)/examples/,scalar_graph fit_line decision_boundary newton jacobi_sweeps transformer)
DOC_PROGRAMS = $(basename $(wildcard $(BUILD)/docs/*.cpp))
CXX_FILES = $(shell find $(wildcard src tests examples bench) -name '*.[ch]pp')

# Build in parallel unasked, unless a goal removes or rewrites what the other goals read.
ifeq ($(MAKELEVEL)$(filter clean format,$(MAKECMDGOALS)),0)
MAKEFLAGS += -j$(JOBS)
endif
MAKEFLAGS += --no-builtin-rules --no-print-directory

.DELETE_ON_ERROR:
.PHONY: help demo test test-vulkan examples pictures resnet18 fashion docs-check run-doc-programs header shaders dist format format-check deps clean FORCE

help: ## List the targets
	@awk -F ':.*## ' '/^[a-zA-Z0-9_-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' $(filter-out %.d,$(MAKEFILE_LIST))
	@echo
	@echo '  CXX=clang++         The compiler; CPPFLAGS, CXXFLAGS and LDFLAGS add flags'
	@echo '  BUILD=build/other   Where everything is built; use one for each configuration'
	@echo '  HEADER_DIR=src      Build against the parts in src/, not the generated header'
	@echo '  TESTS=tests/x.cpp   Build and run only these test files'
	@echo '  ARGS=...            Arguments for the demo, resnet18, fashion or doctest'
	@echo '  DEVICE=vulkan       Run the demo or the benchmark there; needs the Vulkan headers'
	@echo '  SEPARATE=1          Compile the library once for all the examples, with NABLA_SEPARATE'
	@echo '  JOBS=1              Compilations at once; the default is one for each core'

demo: $(DEMO) ## Train a small convolutional network on handwritten digits
	$(DEMO) examples/data/digits.csv --device $(DEVICE) $(ARGS)

test: $(BUILD)/tests/unit $(TEST_PROGRAMS) ## Build and run the tests
	@$(call run_each,$(TEST_PROGRAMS))
	$(BUILD)/tests/unit $(ARGS)

test-vulkan: $(BUILD)/tests/vulkan/unit $(BUILD)/tests/vulkan/exit ## Test the Vulkan backend on the first device
	$(BUILD)/tests/vulkan/exit
	$(BUILD)/tests/vulkan/unit $(ARGS)

examples: $(EXAMPLES) ## Build and run the examples that need no other package or file
	@$(call run_each,$(filter-out $(DEMO),$(EXAMPLES)))
	$(DEMO) examples/data/digits.csv

resnet18: $(BUILD)/examples/resnet18 ## Classify a photograph: ARGS='model.safetensors PHOTO'; needs libstb-dev
	$< $(ARGS)

fashion: $(BUILD)/examples/fashion ## Train on Fashion-MNIST; needs zlib1g-dev and dataset-fashion-mnist
	$< --output $(BUILD)/fashion $(ARGS)

pictures: $(ILLUSTRATED) ## Redraw docs/pictures/, which needs Graphviz
	@mkdir -p docs/pictures
	@for program in $(ILLUSTRATED); do echo "$$program"; "$$program" docs/pictures || exit 1; done
	dot -Tsvg docs/pictures/scalar_graph.dot -o docs/pictures/scalar_graph.svg

# The programs are known only once they are extracted, hence the second make.
docs-check: $(DEPS) $(HEADER_DIR)/nablatensor.hpp ## Compile and run the C++ blocks of README.md and docs/
	tools/extract_docs.sh $(BUILD)/docs $(wildcard README.md docs/*.md)
	@$(MAKE) run-doc-programs

run-doc-programs: $(DOC_PROGRAMS)
	@$(call run_each,$(DOC_PROGRAMS))

header: ## Regenerate nablatensor.hpp from src/
	tools/amalgamate.sh nablatensor.hpp

shaders: ## Compile src/vulkan/shaders/ into src/; needs glslang-tools and spirv-tools
	tools/shaders.sh src/vulkan/spirv_generated.hpp

# Lets `make header test` wait for the new header.
ifneq ($(filter header,$(MAKECMDGOALS)),)
nablatensor.hpp: header ;
endif

dist: $(DEPS_DIR)/installed ## Write build/dist/nablatensor.hpp, which has xsimd folded in
	@mkdir -p $(BUILD)/dist
	tools/amalgamate.sh $(BUILD)/dist/nablatensor.hpp $(DEPS_DIR)/include

format: ## Format all C++ code
	@$(CLANG_FORMAT) -i $(CXX_FILES)

format-check: ## Fail if any C++ code is not formatted
	@$(CLANG_FORMAT) --dry-run --Werror $(CXX_FILES)

deps: $(DEPS_DIR)/installed ## Set up xsimd and doctest; other targets do this by themselves

clean: ## Remove the build directory
	rm -rf $(BUILD)

$(DEPS_DIR)/installed:
	CXX='$(CXX)' CPPFLAGS='$(CPPFLAGS)' tools/deps.sh $(DEPS_DIR)
	@touch $@

# A .setting file is rewritten only when its value changes, which rebuilds whatever depends on it.
$(BUILD)/compiler.setting: export SETTING = $(call compile) $(USE_IMPLEMENTATION) $(IMPLEMENTATION_FLAGS) $(LDFLAGS)
$(BUILD)/compiler.setting: FORCE
	@mkdir -p $(@D)
	@printf '%s\n' "$$SETTING" | cmp -s - $@ || printf '%s\n' "$$SETTING" >$@

$(BUILD)/tests/unit1.cpp: FORCE
	@JOBS=$(JOBS) tools/test_units.sh $(@D) $(UNIT_SOURCES)
$(BUILD)/tests/unit2.cpp: $(BUILD)/tests/unit1.cpp FORCE ;

$(BUILD)/tests/unit%.o: $(BUILD)/tests/unit%.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	$(call compile,-O1) -I. -c $< -o $@

$(BUILD)/tests/main.o: tests/main.cpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O0) -c $< -o $@

$(BUILD)/tests/unit: $(UNIT_OBJECTS)
	$(CXX) -pthread $(CXXFLAGS) $(UNIT_OBJECTS) $(LDFLAGS) -o $@

# The CPU's kernels serve only as the reference here, and compile fastest when scalar.
$(BUILD)/tests/vulkan/%.o: tests/vulkan/%.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O0) -DNABLA_VULKAN -DNABLA_NO_SIMD -c $< -o $@

$(BUILD)/tests/vulkan/unit: $(VULKAN_OBJECTS) $(BUILD)/tests/main.o
	$(CXX) -pthread $(CXXFLAGS) $^ $(LDFLAGS) -ldl -o $@

$(BUILD)/tests/vulkan/exit: $(BUILD)/tests/vulkan/exit.o
	$(CXX) -pthread $(CXXFLAGS) $^ $(LDFLAGS) -ldl -o $@

# A test program's first line, "// flags: ...", names the compiler flags that it is there to test.
$(BUILD)/tests/programs/%: tests/programs/%.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O1) $(shell sed -n '1s|^// flags:||p' $<) $< $(LDFLAGS) $(LDLIBS) -o $@

# Plain -O2 and no -march, as most users build.
$(BUILD)/examples/%: examples/%.cpp $(HEADER_DIR)/nablatensor.hpp $(IMPLEMENTATION) $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O2) $< $(USE_IMPLEMENTATION) $(LDFLAGS) $(LDLIBS) -o $@

$(BUILD)/implementation.o: $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	$(call compile,-O2) $(IMPLEMENTATION_FLAGS) -DNABLA_IMPLEMENTATION -include nablatensor.hpp -c -x c++ /dev/null -o $@

$(BUILD)/examples/fashion: LDLIBS += -lz

# -O0 compiles fastest and covers debug builds. A block in the docs may name a result without using it. One that sets
# a macro of its own cannot share the library with the others.
$(BUILD)/docs/%: $(BUILD)/docs/%.cpp $(IMPLEMENTATION) $(DEPS)
	$(call compile,-O0) -Wno-unused $< $(if $(shell grep 'define NABLA_' $<),,$(USE_IMPLEMENTATION)) $(LDFLAGS) -o $@

-include bench/bench.mk tools/install.mk examples/embedded/embedded.mk examples/mpi/mpi.mk
-include tests/portability/portability.mk tests/soak/soak.mk tests/fuzz/fuzz.mk
-include $(UNIT_OBJECTS:.o=.d) $(IMPLEMENTATION:.o=.d) $(wildcard $(BUILD)/tests/vulkan/*.d) $(TEST_PROGRAMS:=.d) $(EXAMPLES:=.d) $(REAL_MODELS:=.d)
