#!/bin/sh
# Writes all that a project needs under PREFIX: the header with xsimd folded in, the source file that compiles it once,
# and their descriptions for pkg-config and CMake. Nothing in them names PREFIX, so they can be moved. Run it from the
# repository root.
#
# Usage: [CXX=compiler] tools/package.sh PREFIX DEPS_DIR
set -eu

prefix=${1:?usage: tools/package.sh PREFIX DEPS_DIR}
deps_dir=${2:?usage: tools/package.sh PREFIX DEPS_DIR}
version=$(tools/version.sh)

tools/deps.sh "$deps_dir" xsimd
mkdir -p "$prefix/include" "$prefix/share/nablatensor" "$prefix/share/pkgconfig" "$prefix/share/cmake/nablatensor"
tools/amalgamate.sh "$prefix/include/nablatensor.hpp" "$deps_dir/include"
# The time stamps are kept, so that setting a build up again does not compile the library again.
cp -p nablatensor.cpp tools/package/CMakeLists.txt "$prefix/share/nablatensor"
for file in pkgconfig/nablatensor.pc cmake/nablatensor/nablatensor-config.cmake \
    cmake/nablatensor/nablatensor-config-version.cmake; do
    sed "s/@VERSION@/$version/" "tools/package/${file##*/}" >"$prefix/share/$file"
done
