#!/usr/bin/env bash
# Programs from files with different -march flags, in any order. At -O0 nothing is inlined, so they share the most.
# src/core/flags.hpp says how to mend what this finds.
# shellcheck source=tests/packaging/common.sh
. "$(dirname "$0")/common.sh"

sources=$checks/mixed_flags

# object NAME SOURCE FLAG...
object() { compile -I "$library" -isystem system -c "$sources/$2.cpp" -o "$1.o" "${@:3}"; }

# Whichever of an object's functions another file may be given, they must hold only plain instructions.
check_shared_code() {
    nm --defined-only "$1" | awk '$2 == "W" { print $3 }' >weak
    # Linking first merges the sections, of which objdump would take minutes to read thousands.
    compile -Wl,--unresolved-symbols=ignore-all "$1" -o alone
    objdump -d --no-show-raw-insn alone | awk -f "$sources/shared_code.awk" weak - | c++filt -p
    # A shared table must not point to tagged code.
    readelf -rW "$1" | awk '/^Relocation section/ { table = $3 }
        table ~ /\.data.*\._Z/ && table !~ /B[0-9]+flags_/ && /B[0-9]+flags_.* \+ / && $5 !~ /^_ZT/ { print table; exit 1 }'
    # Only these variables may exist once for each set of flags.
    ! nm -C --format=sysv "$1" | grep -E 'flags_.*\|\.t?bss' | grep -vE '::(dying|is_emptying|registered|at_exit) *\|'
}

# The kernels, for three instruction sets. Every processor runs the layers that it can.
object plain plain
object haswell haswell -march=haswell
object skylake skylake -march=skylake-avx512
for order in 'plain.o haswell.o skylake.o' 'haswell.o plain.o skylake.o' 'skylake.o haswell.o plain.o'; do
    # shellcheck disable=SC2086 # It holds several words.
    compile -pthread $order -o layers
    [[ $(qemu-x86_64 -cpu Nehalem layers) == 1 ]]
    [[ $(qemu-x86_64 -cpu max layers) == 2 ]]
    ./layers >/dev/null
done
echo "mixed flags, kernels: ok"

# The rest of the library. `tours IMPLEMENTATION FLAG...` links the wide file first.
tours() {
    object wide_tour tour -DNABLA_NO_SIMD -DTOUR=wide -march=haswell "${@:2}"
    object plain_tour tour -DNABLA_NO_SIMD -DTOUR=plain "${@:2}"
    object tours tours -DNABLA_NO_SIMD "${@:2}"
    compile -pthread wide_tour.o plain_tour.o tours.o ${1:+"$1"} -o tours
    qemu-x86_64 -cpu Nehalem tours >/dev/null
    [[ $(qemu-x86_64 -cpu max tours) == *'both tours' ]]
    check_shared_code wide_tour.o
}
tours ''
# The same with the library compiled once, optimized, and under Clang takes minutes, so CI leaves it out.
if [[ ${ALL_TOURS:-} ]]; then
    compile -I "$library" -DNABLA_NO_SIMD -c "$library/nablatensor.cpp" -o nabla.o
    tours nabla.o -DNABLA_SEPARATE
    object optimized tour -DNABLA_NO_SIMD -DTOUR=wide -march=skylake-avx512 -O2
    check_shared_code optimized.o
    CXX=clang++ object clang tour -DNABLA_NO_SIMD -DTOUR=wide -march=skylake-avx512 -std=c++20
    check_shared_code clang.o
fi
echo "mixed flags, tours: ok"

# What cannot be kept apart links only with the plain file first.
object plain_drawing drawing -DNABLA_NO_SIMD -DDRAW=main
object wide_drawing drawing -DNABLA_NO_SIMD -DDRAW=draw -march=haswell
compile -pthread plain_drawing.o wide_drawing.o -o drawing
qemu-x86_64 -cpu Nehalem drawing
if compile -pthread -Wl,--gc-sections wide_drawing.o plain_drawing.o -o drawing 2>errors; then exit 1; fi
grep -q nabla_link_this_file_before_any_that_uses_to_dot_with__AVX2__ errors
object wide_drawing drawing -DNABLA_NO_SIMD -DDRAW=draw -march=haswell -DNABLA_ANY_LINK_ORDER
compile -pthread wide_drawing.o plain_drawing.o -o drawing
echo "mixed flags, link order: ok"
