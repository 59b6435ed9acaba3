# Included by the Makefile: installing, and the checks of each way into a project.

PREFIX ?= /usr/local
INSTALLED = include/nablatensor.hpp share/pkgconfig/nablatensor.pc \
    share/cmake/nablatensor/nablatensor-config.cmake share/cmake/nablatensor/nablatensor-config-version.cmake

.PHONY: install uninstall test-packaging

install: ## Install the header, xsimd folded in, for pkg-config and CMake: PREFIX=/usr/local, DESTDIR=
	CXX='$(CXX)' CPPFLAGS='$(CPPFLAGS)' tools/package.sh $(BUILD)/package $(DEPS_DIR)
	umask 022 && mkdir -p $(foreach folder,$(sort $(dir $(INSTALLED))),"$(DESTDIR)$(PREFIX)/$(folder)")
	for file in $(INSTALLED); do install -m 644 $(BUILD)/package/$$file "$(DESTDIR)$(PREFIX)/$$file" || exit 1; done

uninstall: ## Remove what make install put there
	rm -f $(foreach file,$(INSTALLED),"$(DESTDIR)$(PREFIX)/$(file)")
	[ ! -d "$(DESTDIR)$(PREFIX)/share/cmake/nablatensor" ] || rmdir "$(DESTDIR)$(PREFIX)/share/cmake/nablatensor"

PACKAGING_CHECKS ?= routes separate mixed_flags plugin

test-packaging: $(DEPS_DIR)/installed ## Use the library from other projects, with mixed -march flags, and in a plug-in
	@for check in $(PACKAGING_CHECKS); do \
	    CXX='$(CXX)' CXXFLAGS='$(CXXFLAGS)' tests/packaging/$$check.sh $(DEPS_DIR)/include || exit 1; done
