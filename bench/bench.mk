# Included by the Makefile. Each folder of bench/ is a group: its cases.hpp lists the rows, nabla.cpp does them with our
# header, and each peer_*.cpp with another library.

OPENBLAS_VERSION = 0.3.34
TORCH_VERSION = 2.10.0
EIGEN_VERSION = 5.0.1
# pocketfft has no package of its own. That of MLX installs its header, and nothing else of it is used.
MLX_VERSION = 0.31.1
OPENBLAS_DIR ?= $(BUILD)/openblas
TORCH_DIR ?= $(BUILD)/torch
EIGEN_DIR ?= $(BUILD)/eigen
POCKETFFT_DIR ?= $(BUILD)/pocketfft

IS_X86 := $(filter x86_64 amd64,$(shell uname -m))
ifneq ($(DEVICE),cpu)
# The peers and the ceiling stay on the CPU. Linear algebra and Fourier transforms have no shaders.
BENCH_GROUPS ?= matmul elementwise convolution training inference
BENCH_BUILDS ?= native
endif
BENCH_GROUPS ?= $(patsubst bench/%/cases.hpp,%,$(wildcard bench/*/cases.hpp))
# Our builds. The first is compared with the peers; run.py says which are compared with each other.
BENCH_BUILDS ?= native $(if $(IS_X86),avx2) plain no_xsimd
BENCH_PEERS ?= *
flags_native = $(if $(IS_X86),-march=native,-mcpu=native)
flags_avx2 = -mavx2 -mfma
flags_no_xsimd = -DNABLA_NO_XSIMD

BENCH = $(BUILD)/bench
CONTENDERS = $(foreach group,$(BENCH_GROUPS),$(addprefix $(BENCH)/$(group)/,$(BENCH_BUILDS) $(if $(BASELINE),baseline)) \
    $(patsubst %.cpp,$(BUILD)/%,$(wildcard $(BENCH_PEERS:%=bench/$(group)/peer_%.cpp))))
OPENBLAS_HEADER = $(OPENBLAS_DIR)/include/cblas.h
TORCH_HEADER = $(TORCH_DIR)/include/ATen/ATen.h
EIGEN_HEADER = $(EIGEN_DIR)/include/eigen3/Eigen/Dense
POCKETFFT_HEADER = $(POCKETFFT_DIR)/include/mlx/3rdparty/pocketfft.h

# $(call install_peer,VARIABLE,PACKAGE,OPTIONS): installs a package from conda-forge in the prefix that the variable names.
install_peer = installer=$$(command -v micromamba || command -v mamba || command -v conda) || { \
    echo 'make bench needs micromamba, mamba or conda, or $(1)=a prefix that has $(2)' >&2; exit 1; }; \
    echo 'Installing $(2) in $($(1))'; \
    "$$installer" create --yes --quiet $(3) --override-channels --channel conda-forge --prefix '$(abspath $($(1)))' '$(2)'
# The peers' headers are not written for our warnings.
compile_peer = $(CXX) -std=c++17 -O3 $(flags_native) -DNDEBUG -w -pthread -Ibench -MMD -MP
link_from = -L$(1)/lib -Wl,-rpath,$(abspath $(1))/lib

.PHONY: bench bench-programs footprint

# The two variables would override OpenBLAS's own choice of kernel and block sizes.
bench: bench-programs ## Race peers from conda-forge, and BASELINE=old.hpp; BENCH_GROUPS=matmul picks a group
	@env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE BENCH_DEVICE=$(DEVICE) python3 -B bench/run.py $(BENCH)/ceiling $(CONTENDERS) \
	    --chart $(BENCH)/speed.svg $(ARGS)

bench-programs: $(BENCH)/ceiling $(CONTENDERS)

footprint: $(DEPS) | $(EIGEN_HEADER) ## Print the time to compile a small program, and its size, beside Eigen's
	@python3 -B bench/footprint.py --output $(BUILD)/footprint --header $(HEADER_DIR)/nablatensor.hpp $(ARGS) --compiler \
	    '$(CXX) -std=c++17 -O2 -pthread -I$(HEADER_DIR) $(DEPS_INCLUDE) -isystem $(EIGEN_DIR)/include/eigen3 $(CPPFLAGS) $(CXXFLAGS)'

$(OPENBLAS_HEADER):
	@$(call install_peer,OPENBLAS_DIR,openblas=$(OPENBLAS_VERSION)=*pthreads*)

$(TORCH_HEADER):
	@$(call install_peer,TORCH_DIR,libtorch=$(TORCH_VERSION)=cpu*)

$(EIGEN_HEADER):
	@$(call install_peer,EIGEN_DIR,eigen=$(EIGEN_VERSION))

$(POCKETFFT_HEADER):
	@$(call install_peer,POCKETFFT_DIR,mlx=$(MLX_VERSION),--no-deps)

$(BENCH)/ceiling: bench/ceiling.cpp bench/contender.hpp
	@mkdir -p $(@D)
	$(CXX) -std=c++17 -O2 $(flags_native) -ffp-contract=fast $(WARNINGS) $< -o $@

define our_build
$(BENCH)/%/$(1): bench/%/nabla.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $$(@D)
	$$(call compile,-O2 $$(flags_$(1))) -Ibench $$< $$(LDFLAGS) -o $$@
endef
$(foreach build,$(BENCH_BUILDS),$(eval $(call our_build,$(build))))

# BASELINE is another version to race, at plain -O2: its header, or its build/bench with the programs already in it.
$(BUILD)/baseline.setting: export SETTING = $(BASELINE)
ifneq ($(wildcard $(BASELINE)/.),)
$(BENCH)/%/baseline: $(BASELINE)/%/plain $(BUILD)/baseline.setting
	@mkdir -p $(@D)
	cp $< $@
else
$(BENCH)/baseline/nablatensor.hpp: $(BASELINE) $(BUILD)/baseline.setting
	@mkdir -p $(@D)
	cp $< $@

$(BENCH)/%/baseline: bench/%/nabla.cpp $(BENCH)/baseline/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O2 -I$(BENCH)/baseline) -Ibench $< $(LDFLAGS) -o $@
endif

$(BENCH)/%/peer_openblas: bench/%/peer_openblas.cpp | $(OPENBLAS_HEADER)
	@mkdir -p $(@D)
	$(compile_peer) -isystem $(OPENBLAS_DIR)/include $< $(call link_from,$(OPENBLAS_DIR)) -lopenblas -o $@

$(BENCH)/%/peer_torch: bench/%/peer_torch.cpp | $(TORCH_HEADER)
	@mkdir -p $(@D)
	$(compile_peer) -isystem $(TORCH_DIR)/include -isystem $(TORCH_DIR)/include/torch/csrc/api/include $< \
	    $(call link_from,$(TORCH_DIR)) -ltorch_cpu -lc10 -o $@

$(BENCH)/%/peer_eigen: bench/%/peer_eigen.cpp | $(EIGEN_HEADER)
	@mkdir -p $(@D)
	$(compile_peer) -fopenmp -isystem $(EIGEN_DIR)/include/eigen3 $< -o $@

$(BENCH)/%/peer_pocketfft: bench/%/peer_pocketfft.cpp | $(POCKETFFT_HEADER)
	@mkdir -p $(@D)
	$(compile_peer) -isystem $(dir $(POCKETFFT_HEADER)) $< -o $@

-include $(wildcard $(BENCH)/*/*.d)
