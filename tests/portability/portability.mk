# Other compilers, processors and systems: see docs/porting.md. TARGETS='armv7 wasm' picks rows of run.sh.

PORTABILITY = $(BUILD)/portability
OTHER_XSIMDS = $(PORTABILITY)/old-xsimd $(PORTABILITY)/xsimd-13.0
run_targets = BUILD=$(PORTABILITY) HEADER_DIR=$(HEADER_DIR) DEPS_DIR=$(DEPS_DIR) tests/portability/run.sh $(1) $(TARGETS)

.PHONY: portability portability-quick

portability: $(DEPS_DIR)/installed $(OTHER_XSIMDS) ## Run the tests on other compilers and systems, for over an hour
	$(call run_targets,long)

portability-quick: $(DEPS_DIR)/installed $(OTHER_XSIMDS) ## Run one short program on each of them
	$(call run_targets,quick)

# Unpacked and not installed, or every other build would find it.
$(PORTABILITY)/old-xsimd:
	rm -rf $@.new && mkdir -p $@.new
	cd $@.new && apt-get download -qq libxsimd-dev && dpkg -x libxsimd-dev_8.1*.deb .
	mv $@.new $@

# Debian has no package of this release. This one of Pythran, whose author maintains xsimd, holds it unchanged.
$(PORTABILITY)/xsimd-13.0:
	rm -rf $@.new && python3 -m venv $@.new
	$@.new/bin/pip install --quiet --disable-pip-version-check --no-deps --no-compile --target $@.new/package \
		pythran==0.17.0
	mkdir $@ && mv $@.new/package/pythran/xsimd $@ && rm -rf $@.new
