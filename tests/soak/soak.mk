# Hard use, and coverage: see docs/testing.md.

.PHONY: soak soak-quick soak-allocation soak-threads coverage measure-coverage

SOAK = $(BUILD)/tests/soak
LLVM_SUFFIX ?= -19

soak: soak-quick soak-allocation soak-threads fuzz ## Fail every allocation, look for races, and fuzz; takes long

soak-allocation: $(SOAK)/allocation $(SOAK)/allocation-asan
	$(SOAK)/allocation $(ARGS)
	$(SOAK)/allocation-asan $(ARGS)

soak-threads: $(SOAK)/threads
	$< $(ARGS)

soak-quick: $(SOAK)/allocation-quick $(SOAK)/threads-quick $(SOAK)/no_exceptions ## A minute of the first two
	$(SOAK)/allocation-quick
	$(SOAK)/threads-quick
	$(SOAK)/no_exceptions $$(mktemp -d)/saved.npy
	$(SOAK)/no_exceptions $$(mktemp -d)/saved.safetensors

# One instruction set, or none, spares most of the compilation.
$(SOAK)/%.o: tests/soak/%.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O1) -DNABLA_NO_DISPATCH $(SOAK_FLAGS) -c $< -o $@

$(SOAK)/%-quick.o: tests/soak/%.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O0) -DNABLA_NO_SIMD -DSOAK_QUICK $(SOAK_FLAGS) -c $< -o $@

# With vector kernels, GCC's AddressSanitizer would compile for over ten minutes.
$(SOAK)/allocation-asan.o: tests/soak/allocation.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O0) -DNABLA_NO_SIMD -DSOAK_QUICK $(SOAK_FLAGS) -c $< -o $@

ALLOCATION_TESTS = $(addprefix $(SOAK)/allocation,-quick -asan) $(SOAK)/allocation
THREAD_TESTS = $(SOAK)/threads-quick $(SOAK)/threads
$(ALLOCATION_TESTS) $(THREAD_TESTS): %: %.o $(BUILD)/tests/main.o
	$(CXX) -pthread $(CXXFLAGS) $(SOAK_FLAGS) $^ $(LDFLAGS) $(LDLIBS) -o $@

$(ALLOCATION_TESTS): $(SOAK)/refusal.o
$(ALLOCATION_TESTS): private LDLIBS += -Wl,--wrap=fopen
$(SOAK)/allocation-asan $(SOAK)/allocation-asan.o: private SOAK_FLAGS = -fsanitize=address
$(THREAD_TESTS) $(THREAD_TESTS:=.o): private SOAK_FLAGS = -fsanitize=thread

$(SOAK)/no_exceptions: tests/soak/no_exceptions.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O0) -DNABLA_NO_SIMD -fno-exceptions $< $(LDFLAGS) -o $@

coverage: ## Print the share of lines that the tests run; needs clang-tools-19, llvm-19 and lavapipe
	@$(MAKE) -j$(JOBS) BUILD=$(BUILD)/coverage DEPS_DIR=$(DEPS_DIR) HEADER_DIR=src SEPARATE=0 CXX=clang++$(LLVM_SUFFIX) \
		CXXFLAGS='-O0 -fprofile-instr-generate -fcoverage-mapping' measure-coverage

# Each program is read alone: of a function that differs between two of them, llvm-cov would keep only one.
COVERED = $(addprefix $(BUILD)/tests/,unit vulkan/unit programs/optional_libraries soak/allocation-quick)

measure-coverage: $(COVERED:=.json)
	clang-query$(LLVM_SUFFIX) -f tests/soak/statements.query src/nablatensor.hpp -- -x c++ -std=c++17 -w \
		$(DEPS_INCLUDE) -DNABLA_VULKAN -include dlpack/dlpack.h >$(BUILD)/statements.txt
	python3 tests/soak/coverage.py $(BUILD)/statements.txt $(BUILD)/uncovered.txt $^

# Unoptimized, these cases would take minutes. Leaving them out can only lower the figure.
$(BUILD)/tests/unit.json: private LEFT_OUT = \
	-tce='*long sums stay*,*000 pixels*,*sizes of blocks*,*across SIMD lanes*,*threads<double>,*threshold<double>'

$(COVERED:=.json): %.json: %
	rm -f $<.*.profraw
	LLVM_PROFILE_FILE=$<.%p.profraw $< $(LEFT_OUT)
	llvm-profdata$(LLVM_SUFFIX) merge -sparse $<.*.profraw -o $<.profdata
	llvm-cov$(LLVM_SUFFIX) export -skip-expansions -instr-profile $<.profdata $< >$@

-include $(wildcard $(SOAK)/*.d)
