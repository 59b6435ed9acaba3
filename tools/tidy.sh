#!/bin/sh
# Runs clang-tidy on one file, from the repository root. The whole library is checked through src/nablatensor.hpp.
#
# Usage: tools/tidy.sh FILE [COMPILER_FLAG...]
# Example: tools/tidy.sh src/nablatensor.hpp -isystem build/deps/include
set -eu

file=${1:?usage: tools/tidy.sh FILE [COMPILER_FLAG...]}
shift

# The path-sensitive analyzer would spend minutes inside doctest's macros.
case $file in
tests/* | */tests/*) skipped_checks='-clang-analyzer-*' ;;
*) skipped_checks= ;;
esac

# Outside src/ only a file's own code is at issue. NABLA_SEPARATE spares the kernels, where the file can do without them.
case $file in
src/*) set -- "$@" -DNABLA_VULKAN ;;
*tests/kernels.cpp | tests/*kernel* | tests/programs/xsimd_* | tests/portability/vectors.cpp | tests/portability/bytes.cpp) ;;
tests/fuzz/parsers.cpp | tests/programs/real_time.cpp) set -- "$@" -DNABLA_NO_SIMD ;;
*tests/vulkan/*) set -- "$@" -DNABLA_NO_SIMD -DNABLA_VULKAN ;;
examples/mpi/*) set -- "$@" -DNABLA_SEPARATE -DOMPI_SKIP_MPICXX -isystem "$(mpicc --showme:incdirs | cut -d ' ' -f 1)" ;;
*) set -- "$@" -DNABLA_SEPARATE ;;
esac

# A program uses few of the templates that it includes, and leaving the others unparsed saves a third of its time. But
# they then see names that are declared after them, which xsimd and the joined tests cannot bear.
case $file in
src/* | */unit.cpp | */kernels.cpp | tests/test_* | tests/programs/xsimd_* | tests/portability/vectors.cpp | tests/portability/bytes.cpp) ;;
*) set -- "$@" -fdelayed-template-parsing ;;
esac

own_flags=$(sed -n '1s|^// flags:||p' "$file")
# shellcheck disable=SC2086 # own_flags holds several words.
exec clang-tidy-22 --quiet --config-file=.clang-tidy --checks="$skipped_checks" "$file" -- -std=c++17 -I. "$@" \
    $own_flags --system-header-prefix=nablatensor.hpp -Xclang -analyzer-config -Xclang mode=shallow
