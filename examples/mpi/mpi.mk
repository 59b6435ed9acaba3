# Included by the Makefile.

RANKS ?= 2 3
# On this machine alone, through shared memory, and with more processes than cores if need be.
MPIRUN ?= mpirun
MPIRUN_FLAGS ?= --oversubscribe --mca plm isolated --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo
MPI_EXAMPLE = $(BUILD)/examples/mpi/data_parallel
# What the processes run: a copy of it, if they belong to a user who cannot read the build directory.
MPI_PROGRAM ?= $(MPI_EXAMPLE)

.PHONY: mpi

mpi: $(MPI_EXAMPLE) ## Train over Open MPI with RANKS='2 3' processes, and compare with one; needs libopenmpi-dev
	for ranks in $(RANKS); do $(MPIRUN) $(MPIRUN_FLAGS) -n $$ranks $(MPI_PROGRAM) || exit 1; done

# Open MPI's headers are not written for our warnings, and its C++ bindings are another library.
$(MPI_EXAMPLE): private EXAMPLE_INCLUDES = -DOMPI_SKIP_MPICXX $(addprefix -isystem ,$(shell mpicc --showme:incdirs))
$(MPI_EXAMPLE): private LDLIBS += $(shell mpicc --showme:link)

-include $(MPI_EXAMPLE).d
