# Included by the Makefile, after bench.mk. It needs g++-aarch64-linux-gnu, qemu-user and llvm-19, and no ARM processor.

NEON_CXX ?= aarch64-linux-gnu-g++
NEON_OPENBLAS_DIR ?= $(BUILD)/openblas-aarch64
NEON_OPENBLAS = $(NEON_OPENBLAS_DIR)/lib/libopenblas.so.0

.PHONY: neon

neon: $(BUILD)/neon/calls ## Count AArch64 instructions and simulate inner loops, beside OpenBLAS's
	@python3 -B bench/neon.py $< $(ARGS)

$(NEON_OPENBLAS):
	@$(call install_peer,NEON_OPENBLAS_DIR,libopenblas=$(OPENBLAS_VERSION)=*pthreads*,--platform linux-aarch64)

$(BUILD)/neon/calls: bench/neon.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS_DIR)/installed | $(NEON_OPENBLAS)
	@mkdir -p $(@D)
	$(NEON_CXX) -std=c++17 -O2 -pthread $(WARNINGS) -Wno-psabi -I$(HEADER_DIR) $(DEPS_INCLUDE) -MMD -MP $< $(NEON_OPENBLAS) \
	    $(call link_from,$(NEON_OPENBLAS_DIR)) -o $@

-include $(wildcard $(BUILD)/neon/*.d)
