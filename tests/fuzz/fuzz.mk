# Fuzzing: libFuzzer on the parsers, and random programs against a naive reference. See docs/testing.md.

FUZZ_CXX ?= clang++
FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?= npy npz inflate safetensors shards csv einsum device
FUZZ_FIRST_SEED ?= 0
FUZZ_PROGRAMS ?= 200000
FUZZ_DIR = $(BUILD)/fuzz

.PHONY: fuzz fuzz-parsers fuzz-programs fuzz-quick

fuzz: fuzz-parsers fuzz-programs ## Fuzz each parser for FUZZ_SECONDS, and run random programs; needs clang and zlib

fuzz-parsers: $(FUZZ_DIR)/parsers
	@for target in $(FUZZ_TARGETS); do tests/fuzz/fuzz.sh $< $(FUZZ_DIR) $$target -max_total_time=$(FUZZ_SECONDS) || exit 1; done

fuzz-programs: $(FUZZ_DIR)/programs
	$< small $(FUZZ_FIRST_SEED) $(FUZZ_PROGRAMS)
	$< large $(FUZZ_FIRST_SEED) $$(($(FUZZ_PROGRAMS) / 50))

# Comparisons are not traced, since some are of addresses, which differ from run to run.
fuzz-quick: $(FUZZ_DIR)/parsers-quick ## Fuzz each parser for a few seconds, with the same inputs every time
	@rm -rf $(FUZZ_DIR)/quick
	@for target in $(FUZZ_TARGETS); do tests/fuzz/fuzz.sh $< $(FUZZ_DIR)/quick $$target -seed=1 -runs=3000 -use_cmp=0 || exit 1; done

# A quick run would spend longer in the optimizer than it could gain.
$(FUZZ_DIR)/parsers: FUZZ_OPTIMIZATION = -O1
$(FUZZ_DIR)/parsers-quick: FUZZ_OPTIMIZATION = -O0
$(FUZZ_DIR)/parsers $(FUZZ_DIR)/parsers-quick: tests/fuzz/parsers.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(FUZZ_CXX) -std=c++17 $(FUZZ_OPTIMIZATION) $(WARNINGS) -I$(HEADER_DIR) $(DEPS_INCLUDE) $(CPPFLAGS) $(CXXFLAGS) -MMD -MP \
		-gline-tables-only -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
		$(shell sed -n '1s|^// flags:||p' $<) $< $(LDFLAGS) -lz -o $@

# Plain -O2, as most users build.
$(FUZZ_DIR)/programs: tests/fuzz/programs.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O2) $< $(LDFLAGS) -o $@

-include $(wildcard $(FUZZ_DIR)/*.d)
