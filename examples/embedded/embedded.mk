# Bare-metal programs for a Cortex-M4: see docs/embedded.md.

EMBEDDED = $(BUILD)/embedded
CORTEX_M4 = arm-none-eabi-g++ -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16
EMBEDDED_FLAGS = -std=c++17 -Os -Wno-psabi -fno-exceptions -fno-rtti -fno-threadsafe-statics \
	-ffunction-sections -fdata-sections -DNABLA_NO_HEAP -DNABLA_NO_THREADS -DNABLA_NO_IO -DNABLA_NO_SIMD
EMBEDDED_BOARD = $(EMBEDDED)/cortex_m4.o $(EMBEDDED)/files.o

.PHONY: embedded
.PRECIOUS: $(EMBEDDED)/%.o

embedded: $(EMBEDDED)/classify.elf $(EMBEDDED)/fine_tune.elf $(EMBEDDED)/quantized.elf ## Classify and train on an emulated Cortex-M4; see docs/embedded.md
	@examples/embedded/check.sh $(EMBEDDED)/classify.elf 48
	@examples/embedded/check.sh $(EMBEDDED)/fine_tune.elf 96
	@examples/embedded/check.sh $(EMBEDDED)/quantized.elf 96

$(EMBEDDED)/%.elf: $(EMBEDDED)/%.o $(EMBEDDED_BOARD) examples/embedded/mps2.ld
	$(CORTEX_M4) --specs=nano.specs -nostartfiles -T examples/embedded/mps2.ld -Wl,--gc-sections $(filter %.o,$^) -o $@

$(EMBEDDED)/%.o: examples/embedded/%.cpp examples/embedded/embedded.mk
	@mkdir -p $(@D)
	$(CORTEX_M4) $(EMBEDDED_FLAGS) $(WARNINGS) -Werror -I$(HEADER_DIR) -MMD -MP -c $< -o $@

$(EMBEDDED)/files.o: examples/embedded/files.S $(wildcard examples/embedded/*.safetensors)
	@mkdir -p $(@D)
	$(CORTEX_M4) -Wa,-I$(<D) -c $< -o $@

-include $(wildcard $(EMBEDDED)/*.d)
