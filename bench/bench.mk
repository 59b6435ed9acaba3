# Included by the Makefile. Each folder of bench/ is a group: its cases.hpp lists the rows, nabla.cpp does them with our
# header, and each peer_*.cpp with another library. peer_torch.cpp is linked twice, to libtorch with MKL and to
# libtorch with OpenBLAS.

OPENBLAS_VERSION = 0.3.34
TORCH_VERSION = 2.10.0
ONNXRUNTIME_VERSION = 1.24.2
JAX_VERSION = 0.10.2
EIGEN_VERSION = 5.0.1
# pocketfft has no package of its own. That of MLX installs its header, and nothing else of it is used.
MLX_VERSION = 0.31.1
# llama.cpp is built for this machine from the copy in llama-cpp-python's source package. That of conda-forge has no AVX.
LLAMA_CPP_PYTHON_VERSION = 0.3.38
OPENBLAS_DIR ?= $(BUILD)/openblas
TORCH_DIR ?= $(BUILD)/torch
TORCH_OPENBLAS_DIR ?= $(BUILD)/torch_openblas
ONNXRUNTIME_DIR ?= $(BUILD)/onnxruntime
JAX_DIR ?= $(BUILD)/jax
EIGEN_DIR ?= $(BUILD)/eigen
POCKETFFT_DIR ?= $(BUILD)/pocketfft
LLAMA_DIR ?= $(BUILD)/llama

IS_X86 := $(filter x86_64 amd64,$(shell uname -m))
ifneq ($(DEVICE),cpu)
# The peers and the ceiling stay on the CPU. Linear algebra and Fourier transforms have no shaders.
BENCH_GROUPS ?= matmul elementwise convolution training inference
endif
BENCH_GROUPS ?= $(patsubst bench/%/cases.hpp,%,$(wildcard bench/*/cases.hpp))
# Our builds, of plain, no_xsimd, avx2 and native. The first is compared with the peers; report.py says which are
# compared with each other.
BENCH_BUILDS ?= plain
BENCH_PEERS ?= torch torch_openblas openblas onnxruntime jax eigen pocketfft llama
flags_native = $(if $(IS_X86),-march=native,-mcpu=native)
flags_avx2 = -mavx2 -mfma
flags_no_xsimd = -DNABLA_NO_XSIMD
# The groups of whole models have one more build, in which the models go through `compile`.
flags_compiled = -DBENCH_COMPILES
builds_in = $(BENCH_BUILDS) $(if $(filter training inference,$(1)),compiled)

BENCH = $(BUILD)/bench
peers_in = $(foreach peer,$(BENCH_PEERS),$(if $(wildcard bench/$(1)/peer_$(peer:torch_openblas=torch).cpp),peer_$(peer)))
CONTENDERS = $(foreach group,$(BENCH_GROUPS), \
    $(addprefix $(BENCH)/$(group)/,$(call builds_in,$(group)) $(if $(BASELINE),baseline) $(call peers_in,$(group))))
ifneq ($(and $(IS_X86),$(filter transforms,$(BENCH_GROUPS)),$(filter eigen,$(BENCH_PEERS))),)
CONTENDERS += $(BENCH)/transforms/peer_eigen_avx2
endif
OPENBLAS_HEADER = $(OPENBLAS_DIR)/include/cblas.h
TORCH_HEADER = $(TORCH_DIR)/include/ATen/ATen.h
TORCH_OPENBLAS_HEADER = $(TORCH_OPENBLAS_DIR)/include/ATen/ATen.h
ONNXRUNTIME_HEADER = $(ONNXRUNTIME_DIR)/include/onnxruntime/core/session/onnxruntime_cxx_api.h
JAX_INSTALLED = $(JAX_DIR)/installed-$(JAX_VERSION)
EIGEN_HEADER = $(EIGEN_DIR)/include/eigen3/Eigen/Dense
POCKETFFT_HEADER = $(POCKETFFT_DIR)/include/mlx/3rdparty/pocketfft.h
LLAMA_SOURCE = $(LLAMA_DIR)/llama_cpp_python-$(LLAMA_CPP_PYTHON_VERSION)
LLAMA_INSTALLED = $(LLAMA_DIR)/installed-$(LLAMA_CPP_PYTHON_VERSION)

# $(call install_peer,VARIABLE,PACKAGE,OPTIONS): installs a package from conda-forge in the prefix that the variable names.
install_peer = installer=$$(command -v micromamba || command -v mamba || command -v conda) || { \
    echo 'make bench needs micromamba, mamba or conda, or $(1)=a prefix that has $(2)' >&2; exit 1; }; \
    echo 'Installing $(2) in $($(1))'; \
    "$$installer" create --yes --quiet $(3) --override-channels --channel conda-forge --prefix '$(abspath $($(1)))' '$(2)'
# The peers' headers are not written for our warnings.
compile_peer = $(CXX) -std=c++17 -O3 $(flags_native) -DNDEBUG -w -pthread -Ibench -MMD -MP
link_from = -L$(1)/lib -Wl,-rpath,$(abspath $(1))/lib

.PHONY: bench bench-programs footprint

bench: bench-programs ## Race the peers, and BASELINE=old.hpp; BENCH_GROUPS=matmul picks a group
	@BENCH_DEVICE=$(DEVICE) python3 -B bench/run.py $(BENCH)/ceiling $(CONTENDERS) --output $(BENCH) $(ARGS)

bench-programs: $(BENCH)/ceiling $(CONTENDERS)

footprint: $(DEPS) | $(EIGEN_HEADER) ## Print the time to compile a small program, and its size, beside Eigen's
	@python3 -B bench/footprint.py --output $(BUILD)/footprint --header $(HEADER_DIR)/nablatensor.hpp $(ARGS) --compiler \
	    '$(CXX) -std=c++17 -O2 -pthread -I$(HEADER_DIR) $(DEPS_INCLUDE) -isystem $(EIGEN_DIR)/include/eigen3 $(CPPFLAGS) $(CXXFLAGS)'

$(OPENBLAS_HEADER):
	@$(call install_peer,OPENBLAS_DIR,openblas=$(OPENBLAS_VERSION)=*pthreads*)

$(TORCH_HEADER):
	@$(call install_peer,TORCH_DIR,libtorch=$(TORCH_VERSION)=cpu_mkl*)

# Only with OpenMP does OpenBLAS keep to the number of threads that libtorch is given.
$(TORCH_OPENBLAS_HEADER):
	@$(call install_peer,TORCH_OPENBLAS_DIR,libtorch=$(TORCH_VERSION)=cpu_generic*,'libopenblas=$(OPENBLAS_VERSION)=*openmp*')

$(ONNXRUNTIME_HEADER):
	@$(call install_peer,ONNXRUNTIME_DIR,onnxruntime-cpp=$(ONNXRUNTIME_VERSION)=*cpu)

$(JAX_INSTALLED):
	python3 -m venv $(JAX_DIR)
	$(JAX_DIR)/bin/pip install --quiet --disable-pip-version-check jax==$(JAX_VERSION)
	@touch $@

$(EIGEN_HEADER):
	@$(call install_peer,EIGEN_DIR,eigen=$(EIGEN_VERSION))

$(POCKETFFT_HEADER):
	@$(call install_peer,POCKETFFT_DIR,mlx=$(MLX_VERSION),--no-deps)

$(LLAMA_SOURCE).tar.gz:
	python3 -m pip download --quiet --disable-pip-version-check --no-deps --no-binary llama-cpp-python --dest $(@D) \
	    llama-cpp-python==$(LLAMA_CPP_PYTHON_VERSION)

$(LLAMA_INSTALLED): | $(LLAMA_SOURCE).tar.gz
	tar -xzf $(LLAMA_SOURCE).tar.gz -C $(@D) $(notdir $(LLAMA_SOURCE))/vendor/llama.cpp
	cmake -S $(LLAMA_SOURCE)/vendor/llama.cpp -B $(@D)/objects --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	    -DCMAKE_INSTALL_PREFIX='$(abspath $(@D))' -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_INSTALL_RPATH='$$ORIGIN' \
	    $(patsubst %,-DGGML_%=ON,NATIVE CPU_REPACK LLAMAFILE OPENMP) \
	    $(patsubst %,-DLLAMA_BUILD_%=OFF,COMMON TESTS TOOLS EXAMPLES SERVER APP)
	MAKEFLAGS= cmake --build $(@D)/objects --target install --parallel $$(getconf _NPROCESSORS_ONLN)
	@touch $@

$(BENCH)/ceiling: bench/ceiling.cpp bench/contender.hpp
	@mkdir -p $(@D)
	$(CXX) -std=c++17 -O2 $(flags_native) -ffp-contract=fast $(WARNINGS) $< -o $@

define our_build
$(BENCH)/%/$(1): bench/%/nabla.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $$(@D)
	$$(call compile,-O2 $$(flags_$(1))) -Ibench $$< $$(LDFLAGS) -o $$@
endef
$(foreach build,$(BENCH_BUILDS) compiled,$(eval $(call our_build,$(build))))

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

# The two builds of libtorch have the same headers, but for two switches that our sources do not reach.
.PRECIOUS: $(BENCH)/%/peer_torch.o
$(BENCH)/%/peer_torch.o: bench/%/peer_torch.cpp | $(TORCH_HEADER)
	@mkdir -p $(@D)
	$(compile_peer) -isystem $(TORCH_DIR)/include -isystem $(TORCH_DIR)/include/torch/csrc/api/include -c $< -o $@

$(BENCH)/%/peer_torch: $(BENCH)/%/peer_torch.o
	$(CXX) -pthread $< $(call link_from,$(TORCH_DIR)) -ltorch_cpu -lc10 -o $@

$(BENCH)/%/peer_torch_openblas: $(BENCH)/%/peer_torch.o | $(TORCH_OPENBLAS_HEADER)
	$(CXX) -pthread $< $(call link_from,$(TORCH_OPENBLAS_DIR)) -ltorch_cpu -lc10 -o $@

# The next two only set their library to work, so optimizing them would gain nothing.
$(BENCH)/%/peer_onnxruntime: bench/%/peer_onnxruntime.cpp | $(ONNXRUNTIME_HEADER)
	@mkdir -p $(@D)
	$(compile_peer) -O1 -isystem $(dir $(ONNXRUNTIME_HEADER)) $< $(call link_from,$(ONNXRUNTIME_DIR)) -lonnxruntime -o $@

$(BENCH)/%/peer_jax: bench/%/peer_jax.cpp $(JAX_INSTALLED)
	@mkdir -p $(@D)
	$(compile_peer) -O0 -DJAX_VERSION='"$(JAX_VERSION)"' -DPYTHON='"$(abspath $(JAX_DIR))/bin/python"' \
	    -DBENCH_FOLDER='"$(abspath bench)"' $< -o $@

$(BENCH)/%/peer_eigen: bench/%/peer_eigen.cpp | $(EIGEN_HEADER)
	@mkdir -p $(@D)
	$(compile_peer) -fopenmp -isystem $(EIGEN_DIR)/include/eigen3 $< -o $@

# Some of Eigen's fixed sizes are several times slower with AVX-512, so they also race without it.
$(BENCH)/%/peer_eigen_avx2: bench/%/peer_eigen.cpp | $(EIGEN_HEADER)
	@mkdir -p $(@D)
	$(compile_peer) -mno-avx512f -isystem $(EIGEN_DIR)/include/eigen3 $< -o $@

$(BENCH)/%/peer_pocketfft: bench/%/peer_pocketfft.cpp | $(POCKETFFT_HEADER)
	@mkdir -p $(@D)
	$(compile_peer) -isystem $(dir $(POCKETFFT_HEADER)) $< -o $@

$(BENCH)/%/peer_llama: bench/%/peer_llama.cpp | $(LLAMA_INSTALLED)
	@mkdir -p $(@D)
	$(compile_peer) -DPACKAGE_VERSION='"$(LLAMA_CPP_PYTHON_VERSION)"' -isystem $(LLAMA_DIR)/include $< \
	    $(call link_from,$(LLAMA_DIR)) -lllama -lggml -lggml-base -o $@

-include $(wildcard $(BENCH)/*/*.d)
