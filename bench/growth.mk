# Included by the Makefile. It needs no peer.

.PHONY: growth

growth: $(BUILD)/growth/growth ## Time ten times the tape and the batch, and watch freed memory leave
	@$< $(ARGS)

$(BUILD)/growth/growth: bench/growth.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O2) $< $(LDFLAGS) -o $@

-include $(wildcard $(BUILD)/growth/*.d)
