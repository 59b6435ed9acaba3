#!/usr/bin/env bash
# One program from files with different -march flags. At -O0 nothing is inlined, so they share the most functions.
# shellcheck source=tests/packaging/common.sh
. "$(dirname "$0")/common.sh"

object() { compile -I "$library" -isystem system -c "$checks/mixed_flags/$1.cpp" "${@:2}"; }
object plain
object haswell -march=haswell
object skylake -march=skylake-avx512

# With the least demanding file first, every processor runs the layers that it can.
compile -pthread plain.o haswell.o skylake.o -o ascending
qemu-x86_64 -cpu Nehalem ascending >layers
qemu-x86_64 -cpu max ascending >>layers
printf '1\n2\n' | diff - layers
./ascending >layers

# Any other order is right on a processor that has all that the files before the plain one ask for.
compile -pthread haswell.o plain.o skylake.o -o haswell_first
qemu-x86_64 -cpu max haswell_first >/dev/null
compile -pthread skylake.o haswell.o plain.o -o descending
if [[ $(<layers) == 3 ]]; then ./descending >/dev/null; else echo "mixed flags: no AVX-512 here, so that code is only linked"; fi
echo "mixed flags: ok"
