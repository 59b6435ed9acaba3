# `make help` lists the targets and the variables that are worth setting.

BUILD ?= build$(if $(filter-out cpu,$(DEVICE)),/vulkan)
HEADER_DIR ?= .
DEPS_DIR ?= $(BUILD)/deps
# A few test files compile sooner with the header alone than the whole library does.
SEPARATE ?= $(if $(filter undefined,$(origin TESTS)),1,0)
LIBRARY_FLAGS ?= -O2
EXAMPLE_FLAGS ?= -O2
JOBS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
CLANG_FORMAT ?= clang-format
DEVICE ?= cpu

WARNINGS = -Wall -Wextra -Wpedantic -Wshadow -Wconversion
DEVICE_FLAGS = $(if $(filter-out cpu,$(DEVICE)),-DNABLA_VULKAN)
DEPS_INCLUDE = -isystem $(DEPS_DIR)/include
# The tests, the examples and the programs in the docs share one compiled copy of the library.
LIBRARY = $(if $(filter 1,$(SEPARATE)),$(BUILD)/nablatensor.o)
SEPARATE_FLAG = $(if $(LIBRARY),-DNABLA_SEPARATE)
# A section for each function lets the linker drop what a program does not call.
SECTIONS = -ffunction-sections -fdata-sections
COMMA = ,
DROP_UNUSED := $(if $(filter Darwin,$(shell uname -s)),-Wl$(COMMA)-dead_strip,-Wl$(COMMA)--gc-sections)
# The library stands first, so that the linker takes its optimized copy of an inline function.
WITH_LIBRARY = $(if $(LIBRARY),$(SEPARATE_FLAG) $(LIBRARY) $(DROP_UNUSED))
# What every compilation depends on: xsimd and doctest, and the compiler and flags in force.
DEPS = $(DEPS_DIR)/installed $(BUILD)/compiler.setting

# $(call compile,OPTIMIZATION): the user's CXXFLAGS come later, so they win.
compile = $(CXX) -std=c++17 $(1) -pipe -pthread $(WARNINGS) -I$(HEADER_DIR) $(DEPS_INCLUDE) $(DEVICE_FLAGS) $(CPPFLAGS) $(CXXFLAGS) -MMD -MP
# $(call run_each,PROGRAMS,ARGUMENTS): one at a time, so that their output does not mix.
run_each = for program in $(1); do echo "$$program"; "$$program" $(2) || exit 1; done

TEST_SOURCES = $(filter-out tests/main.cpp,$(or $(TESTS),$(wildcard tests/*.cpp tests/programs/*.cpp)))
# A test with "kernel" in its name calls the kernels itself, which a file with NABLA_SEPARATE cannot do.
KERNEL_SOURCES = $(if $(LIBRARY),$(filter $(wildcard tests/test_*kernel*.cpp),$(TEST_SOURCES)))
UNIT_SOURCES = $(filter-out tests/programs/% $(KERNEL_SOURCES),$(TEST_SOURCES))
SUITES = $(if $(UNIT_SOURCES),$(BUILD)/tests/unit) $(if $(KERNEL_SOURCES),$(BUILD)/tests/kernels)
TEST_PROGRAMS = $(patsubst %.cpp,$(BUILD)/%,$(filter tests/programs/%,$(TEST_SOURCES)))
# These need packages and files that the others do not, so they have targets of their own.
REAL_MODELS = $(BUILD)/examples/resnet18 $(BUILD)/examples/fashion
EXAMPLES = $(filter-out $(REAL_MODELS),$(patsubst %.cpp,$(BUILD)/%,$(wildcard examples/*.cpp)))
DIGITS = $(BUILD)/examples/digits
DEMO = $(BUILD)/demo/digits
ILLUSTRATED = $(addprefix $(BUILD)/examples/,scalar_graph fit_line decision_boundary newton jacobi_sweeps transformer point_clouds spectrogram \
    curve_fit oscillator)
DOC_PROGRAMS = $(basename $(wildcard $(BUILD)/docs/*.cpp))
CXX_FILES = nablatensor.cpp $(shell find $(wildcard src tests examples bench) -name '*.[ch]pp')

# Build in parallel unasked, unless a goal removes or rewrites what the other goals read.
ifeq ($(MAKELEVEL)$(filter clean format,$(MAKECMDGOALS)),0)
MAKEFLAGS += -j$(JOBS)
endif
MAKEFLAGS += --no-builtin-rules --no-print-directory

.DELETE_ON_ERROR:
.PHONY: help demo library test test-vulkan examples pictures resnet18 fashion docs-check run-doc-programs header shaders dist format format-check deps clean FORCE

help: ## List the targets
	@awk -F ':.*## ' '/^[a-zA-Z0-9_-]+:.*## / { printf "  make %-17s %s\n", $$1, $$2 }' $(filter-out %.d,$(MAKEFILE_LIST))
	@echo
	@echo '  CXX=clang++         The compiler; CPPFLAGS, CXXFLAGS and LDFLAGS add flags'
	@echo '  BUILD=build/other   Where everything is built; use one for each configuration'
	@echo '  HEADER_DIR=src      Build against the parts in src/, not the generated header'
	@echo '  TESTS=tests/x.cpp   Build and run only these test files'
	@echo '  ARGS=...            Arguments for the demo, resnet18, fashion, chat or doctest'
	@echo '  DEVICE=vulkan       Run the demo or the benchmark there; needs the Vulkan headers'
	@echo '  SEPARATE=0          Build tests and examples from the header alone, as the demo and TESTS= do'
	@echo '  LIBRARY_FLAGS=-O2   For the library that is compiled once; they override CXXFLAGS'
	@echo '  JOBS=1              Compilations at once; the default is one for each core'

demo: $(DEMO) ## Train a small convolutional network on handwritten digits
	$(DEMO) examples/data/digits.csv --device $(DEVICE) $(ARGS)

library: $(BUILD)/nablatensor.o ## Compile the library once, as build/nablatensor.o

test: $(SUITES) $(TEST_PROGRAMS) ## Build and run the tests
	@$(call run_each,$(TEST_PROGRAMS))
	@$(call run_each,$(SUITES),$(ARGS))

test-vulkan: $(BUILD)/tests/vulkan/unit $(BUILD)/tests/vulkan/exit ## Test the Vulkan backend on the first device
	$(BUILD)/tests/vulkan/exit
	$(BUILD)/tests/vulkan/unit $(ARGS)

examples: $(EXAMPLES) ## Build and run the examples that need no other package or file
	@$(call run_each,$(filter-out $(DIGITS),$(EXAMPLES)))
	$(DIGITS) examples/data/digits.csv

resnet18: $(BUILD)/examples/resnet18 ## Classify a photograph: ARGS='model.safetensors PHOTO'; needs libstb-dev
	$< $(ARGS)

fashion: $(BUILD)/examples/fashion ## Train on Fashion-MNIST; needs zlib1g-dev and dataset-fashion-mnist
	$< --output $(BUILD)/fashion $(ARGS)

pictures: $(ILLUSTRATED) ## Redraw docs/pictures/, which needs Graphviz
	@mkdir -p docs/pictures
	@for program in $(ILLUSTRATED); do echo "$$program"; "$$program" docs/pictures || exit 1; done
	dot -Tsvg docs/pictures/scalar_graph.dot -o docs/pictures/scalar_graph.svg

# The programs are known only once they are extracted, hence the second make. All that they share with other goals is
# built before it starts, or both makes would write the same file at once.
docs-check: $(DEPS) $(HEADER_DIR)/nablatensor.hpp $(LIBRARY) ## Compile and run the C++ blocks of README.md and docs/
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
	cp nablatensor.cpp $(BUILD)/dist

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
$(BUILD)/compiler.setting: export SETTING = $(call compile) $(LDFLAGS)
$(BUILD)/library.setting: export SETTING = $(LIBRARY_FLAGS)
$(BUILD)/separate.setting: export SETTING = $(SEPARATE_FLAG)
$(BUILD)/examples.setting: export SETTING = $(SEPARATE_FLAG) $(EXAMPLE_FLAGS)
$(addprefix $(BUILD)/,$(addsuffix .setting,compiler library separate examples baseline)): FORCE
	@mkdir -p $(@D)
	@printf '%s\n' "$$SETTING" | cmp -s - $@ || printf '%s\n' "$$SETTING" >$@

# This is what nablatensor.cpp says, but that file would include the header beside it, whatever HEADER_DIR is.
$(BUILD)/nablatensor.o: $(HEADER_DIR)/nablatensor.hpp $(DEPS) $(BUILD)/library.setting
	$(call compile) $(LIBRARY_FLAGS) $(SECTIONS) -DNABLA_IMPLEMENTATION -include $< -c -x c++ /dev/null -o $@

# GCC generates the code of one file on several cores only when it optimizes at link time. Other compilers fail the trial,
# and get no such flag.
ON_ALL_CORES = $(if $(filter-out 1,$(JOBS)),$(shell flags='-flto=$(JOBS)'; \
    echo 'int main() {}' | $(CXX) $$flags -x c++ - -o $(BUILD)/trial 2>/dev/null && echo $$flags; rm -f $(BUILD)/trial))

# The demo is built from the header alone, the quickest way to one program. It downloads nothing, and uses xsimd if that
# is there.
$(DEMO): examples/digits.cpp $(HEADER_DIR)/nablatensor.hpp $(BUILD)/compiler.setting
	@mkdir -p $(@D)
	$(call compile,-O2) $(if $(DEVICE_FLAGS),,$(ON_ALL_CORES)) $< $(LDFLAGS) -o $@

$(BUILD)/tests/unit.cpp: FORCE
	@tools/join_tests.sh $@ $(sort $(UNIT_SOURCES))

$(BUILD)/tests/kernels.cpp: FORCE
	@tools/join_tests.sh $@ $(sort $(KERNEL_SOURCES))

$(BUILD)/tests/vulkan/unit.cpp: FORCE
	@tools/join_tests.sh $@ $(sort $(wildcard tests/vulkan/test_*.cpp))

# With the kernels in the library, optimizing the tests would take longer than running them.
$(BUILD)/tests/unit.o: $(BUILD)/tests/unit.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS) $(BUILD)/separate.setting
	$(call compile,$(if $(LIBRARY),-O0,-O1)) $(SEPARATE_FLAG) -I. -c $< -o $@

$(BUILD)/tests/kernels.o: $(BUILD)/tests/kernels.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	$(call compile,-O1) -I. -c $< -o $@

$(BUILD)/tests/main.o: tests/main.cpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O0) -c $< -o $@

$(BUILD)/tests/unit: $(LIBRARY) $(BUILD)/tests/unit.o $(BUILD)/tests/main.o
	$(CXX) -pthread $(CXXFLAGS) $^ $(LDFLAGS) -o $@

$(BUILD)/tests/kernels: $(BUILD)/tests/kernels.o $(BUILD)/tests/main.o
	$(CXX) -pthread $(CXXFLAGS) $^ $(LDFLAGS) -o $@

# The CPU's kernels serve only as the reference here, and compile fastest when scalar.
$(BUILD)/tests/vulkan/unit: $(BUILD)/tests/vulkan/unit.cpp $(BUILD)/tests/main.o
$(BUILD)/tests/vulkan/exit: tests/vulkan/exit.cpp
$(BUILD)/tests/vulkan/unit $(BUILD)/tests/vulkan/exit: $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O0) -DNABLA_VULKAN -DNABLA_NO_SIMD -I. $(filter %/$(@F).cpp %.o,$^) $(LDFLAGS) -ldl -o $@

# A test program's first line, "// flags: ...", names the compiler flags that it is there to test.
$(BUILD)/tests/programs/%: tests/programs/%.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O1) $(shell sed -n '1s|^// flags:||p' $<) $< $(LDFLAGS) $(LDLIBS) -o $@

# Plain -O2 and no -march, as most users build.
$(BUILD)/examples/%: examples/%.cpp $(HEADER_DIR)/nablatensor.hpp $(LIBRARY) $(DEPS) $(BUILD)/examples.setting
	@mkdir -p $(@D)
	$(call compile,$(EXAMPLE_FLAGS)) $(EXAMPLE_INCLUDES) $(WITH_LIBRARY) $< $(LDFLAGS) $(LDLIBS) -o $@

$(BUILD)/examples/fashion: private LDLIBS += -lz

# -O0 compiles fastest and covers debug builds. A block in the docs may name a result without using it. One that sets
# a macro of its own cannot share the library with the others.
$(BUILD)/docs/%: $(BUILD)/docs/%.cpp $(LIBRARY) $(DEPS)
	$(call compile,-O0) -Wno-unused $(if $(shell grep 'define NABLA_' $<),,$(WITH_LIBRARY)) $< $(LDFLAGS) -o $@

-include bench/bench.mk bench/growth.mk bench/neon.mk tools/install.mk examples/chat/chat.mk examples/embedded/embedded.mk examples/mpi/mpi.mk
-include tests/portability/portability.mk tests/soak/soak.mk tests/fuzz/fuzz.mk
-include $(wildcard $(addprefix $(BUILD)/,*.d demo/*.d tests/*.d tests/vulkan/*.d tests/programs/*.d examples/*.d))
