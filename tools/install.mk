# Included by the Makefile: installing, and the checks of each way into a project.

PREFIX ?= /usr/local
PACKAGE = $(BUILD)/package
HEADER_FILES = include/nablatensor.hpp share/pkgconfig/nablatensor.pc \
    share/nablatensor/nablatensor.cpp share/nablatensor/CMakeLists.txt \
    share/cmake/nablatensor/nablatensor-config.cmake share/cmake/nablatensor/nablatensor-config-version.cmake
COMPILED_FILES = lib/libnablatensor.a share/pkgconfig/nablatensor-compiled.pc

# $(call install_files,FILES)
install_files = umask 022 && mkdir -p $(foreach folder,$(sort $(dir $(1))),"$(DESTDIR)$(PREFIX)/$(folder)") && \
    for file in $(1); do install -m 644 $(PACKAGE)/$$file "$(DESTDIR)$(PREFIX)/$$file" || exit 1; done

.PHONY: install install-compiled uninstall test-packaging

install: ## Install the header, xsimd folded in, for pkg-config and CMake: PREFIX=/usr/local, DESTDIR=
	CXX='$(CXX)' CPPFLAGS='$(CPPFLAGS)' tools/package.sh $(PACKAGE) $(DEPS_DIR)
	$(call install_files,$(HEADER_FILES))

# pkg-config cannot build anything, so its library is compiled here. Programs get the macros that it was compiled with.
install-compiled: install ## The same, and the library compiled once, for pkg-config
	$(CXX) -std=c++17 -pthread -I$(PACKAGE)/include $(DEVICE_FLAGS) $(CPPFLAGS) $(CXXFLAGS) $(LIBRARY_FLAGS) $(SECTIONS) -fPIC \
	    -c $(PACKAGE)/share/nablatensor/nablatensor.cpp -o $(PACKAGE)/nablatensor.o
	mkdir -p $(PACKAGE)/lib && $(AR) rcs $(PACKAGE)/lib/libnablatensor.a $(PACKAGE)/nablatensor.o
	sed -e "s/@VERSION@/$$(tools/version.sh)/" -e 's/@MACROS@/$(filter -DNABLA_%,$(DEVICE_FLAGS) $(CPPFLAGS) $(CXXFLAGS))/' \
	    -e 's/@DROP_UNUSED@/$(DROP_UNUSED)/' tools/package/nablatensor-compiled.pc >$(PACKAGE)/share/pkgconfig/nablatensor-compiled.pc
	$(call install_files,$(COMPILED_FILES))

uninstall: ## Remove what either of them put there
	rm -f $(foreach file,$(HEADER_FILES) $(COMPILED_FILES),"$(DESTDIR)$(PREFIX)/$(file)")
	for folder in "$(DESTDIR)$(PREFIX)/share/nablatensor" "$(DESTDIR)$(PREFIX)/share/cmake/nablatensor"; do \
	    [ ! -d "$$folder" ] || rmdir "$$folder" || exit 1; done

PACKAGING_CHECKS ?= routes separate mixed_flags plugin

test-packaging: $(DEPS_DIR)/installed $(BUILD)/nablatensor.o ## Use the library from other projects, with mixed -march flags, and in a plug-in
	@for check in $(PACKAGING_CHECKS); do \
	    CXX='$(CXX)' CXXFLAGS='$(CXXFLAGS)' tests/packaging/$$check.sh $(DEPS_DIR)/include $(BUILD)/nablatensor.o || exit 1; done
