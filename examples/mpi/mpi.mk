# Included by the Makefile.

RANKS ?= 2 3
# On this machine alone, through shared memory, and with more processes than cores if need be.
MPIRUN ?= mpirun
MPIRUN_FLAGS ?= --oversubscribe --mca plm isolated --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo
MPI_EXAMPLE = $(BUILD)/examples/mpi/data_parallel

.PHONY: mpi

mpi: $(MPI_EXAMPLE) ## Train over Open MPI with RANKS='2 3' processes, and compare with one; needs libopenmpi-dev
	for ranks in $(RANKS); do $(MPIRUN) $(MPIRUN_FLAGS) -n $$ranks $< || exit 1; done

# Open MPI's headers are not written for our warnings, and its C++ bindings are another library.
$(MPI_EXAMPLE): examples/mpi/data_parallel.cpp $(HEADER_DIR)/nablatensor.hpp $(DEPS)
	@mkdir -p $(@D)
	$(call compile,-O2) -DOMPI_SKIP_MPICXX $(addprefix -isystem ,$(shell mpicc --showme:incdirs)) $< \
	    $(LDFLAGS) $(shell mpicc --showme:link) -o $@

-include $(MPI_EXAMPLE).d
