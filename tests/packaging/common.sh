# shellcheck shell=bash
# The start of each check: a scratch folder, and in it a copy of the working tree with a freshly generated header.
#
# Usage of each: [CXX=compiler] [CXXFLAGS=-O2] tests/packaging/CHECK.sh XSIMD_INCLUDE_DIR LIBRARY_OBJECT
# Run it from the repository root. The object is that of `make library`.
set -Eeuo pipefail

xsimd=$(realpath "${1:?the folder that holds xsimd/}/xsimd")
LIBRARY_OBJECT=$(realpath "${2:?the compiled library}")
export LIBRARY_OBJECT
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'echo "$0: line $LINENO failed" >&2' ERR
# The settings of the make that started us are not a user's.
unset MAKEFLAGS MAKELEVEL BUILD DEPS_DIR HEADER_DIR PREFIX DESTDIR LIBRARY_FLAGS

export CXX=${CXX:-c++}
export CXXFLAGS="-O0 -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror ${CXXFLAGS:-}"
library=$scratch/nablatensor
# shellcheck disable=SC2034 # The checks use it.
checks=$PWD/tests/packaging

mkdir "$library" "$scratch/system"
ln -s "$xsimd" "$scratch/system/xsimd"
cp -R CMakeLists.txt LICENSE Makefile README.md meson.build meson_options.txt nablatensor.cpp src tools "$library"
(cd "$library" && tools/amalgamate.sh nablatensor.hpp)
cd "$scratch"

compile() {
    # shellcheck disable=SC2086 # Both may hold several words.
    $CXX -std=c++17 $CXXFLAGS "$@"
}
