# Hard use, and coverage: see docs/testing.md.

.PHONY: soak soak-quick soak-allocation soak-threads coverage measure-coverage

SOAK = $(BUILD)/tests/soak
LLVM_SUFFIX ?= -19

soak: soak-quick soak-allocation soak-threads fuzz ## Fail every allocation, look for races, and fuzz; takes long

soak-allocation soak-threads: soak-%: $(SOAK)/%
	$< $(ARGS)

soak-quick: $(SOAK)/allocation-quick $(SOAK)/threads-quick $(SOAK)/no_exceptions ## A minute of the first two
	$(SOAK)/allocation-quick
	$(SOAK)/threads-quick
	$(SOAK)/no_exceptions $$(mktemp -d)/saved.npy
	$(SOAK)/no_exceptions $$(mktemp -d)/saved.safetensors

# One instruction set, or none, spares most of the compilation.
$(SOAK)/%.o: tests/soak/%.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O1 -g1) -DNABLA_NO_DISPATCH $(SOAK_FLAGS) -c $< -o $@

$(SOAK)/%-quick.o: tests/soak/%.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O0) -DNABLA_NO_SIMD -DSOAK_QUICK $(SOAK_FLAGS) -c $< -o $@

SOAK_PROGRAMS = $(addprefix $(SOAK)/,allocation allocation-quick threads threads-quick)
$(SOAK_PROGRAMS): %: %.o $(BUILD)/tests/main.o
	$(CXX) -pthread $(CXXFLAGS) $(SOAK_FLAGS) $^ $(LDFLAGS) $(LDLIBS) -o $@

$(SOAK)/allocation $(SOAK)/allocation-quick: $(SOAK)/refusal.o
$(SOAK)/allocation $(SOAK)/allocation-quick: private LDLIBS += -Wl,--wrap=fopen -lz
$(SOAK)/allocation $(SOAK)/allocation.o: private SOAK_FLAGS = -fsanitize=address
$(addprefix $(SOAK)/threads,.o -quick.o -quick) $(SOAK)/threads: private SOAK_FLAGS = -fsanitize=thread

$(SOAK)/no_exceptions: tests/soak/no_exceptions.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O0) -DNABLA_NO_SIMD -fno-exceptions $< $(LDFLAGS) -o $@

coverage: ## Print the share of lines that the tests run; needs clang-tools-19, llvm-19 and lavapipe
	@$(MAKE) -j$(JOBS) BUILD=$(BUILD)/coverage DEPS_DIR=$(DEPS_DIR) HEADER_DIR=src CXX=clang++$(LLVM_SUFFIX) \
		CXXFLAGS='-fprofile-instr-generate -fcoverage-mapping' measure-coverage

# Each program is read alone: of a function that differs between two of them, llvm-cov would keep only one.
COVERED = $(addprefix $(BUILD)/tests/,unit vulkan/unit programs/optional_libraries soak/allocation-quick)

measure-coverage: $(COVERED:=.json)
	clang-query$(LLVM_SUFFIX) -f tests/soak/statements.query src/nablatensor.hpp -- -x c++ -std=c++17 -w \
		$(DEPS_INCLUDE) -DNABLA_VULKAN -DNABLA_ZLIB -include dlpack/dlpack.h >$(BUILD)/statements.txt
	python3 tests/soak/coverage.py $(BUILD)/statements.txt $(BUILD)/uncovered.txt $^

$(COVERED:=.json): %.json: %
	rm -f $<.*.profraw
	LLVM_PROFILE_FILE=$<.%p.profraw $<
	llvm-profdata$(LLVM_SUFFIX) merge -sparse $<.*.profraw -o $<.profdata
	llvm-cov$(LLVM_SUFFIX) export -skip-expansions -instr-profile $<.profdata $< >$@

-include $(wildcard $(SOAK)/*.d)
