#!/usr/bin/env bash
# Builds and runs the README's program by each route of docs/installing.md.
# shellcheck source=tests/packaging/common.sh
. "$(dirname "$0")/common.sh"

git -C "$library" init --quiet --initial-branch main
git -C "$library" add .
git -C "$library" -c user.name=test -c user.email=test@example.invalid commit --quiet --no-gpg-sign -m Snapshot
version=$("$library/tools/version.sh")

(cd "$library" && tools/extract_docs.sh "$scratch/readme" README.md)
program=$(cat readme/README-line-*.cpp)$'\n''const bool reported = (std::cout << build_info() << std::endl).good();'

# Only tools/deps.sh is shown where xsimd is, so nothing is downloaded and no build finds it by chance.
providing_xsimd() { CPPFLAGS="-isystem $scratch/system" "$@" >>log; }

# Each route is asked to give one macro to both the library and the program.
macro=NABLA_ANY_LINK_ORDER
export LIBRARY_COMMAND=$scratch/library_command REAL_CXX=$CXX
CXX=$checks/stand_in_compiler.sh

# A project has the README's program as first.cpp and, for the library that is compiled once, as separate.cpp. The
# header-only targets all give the dist header, so the short alone.cpp is enough for them.
new_project() {
    mkdir "$1"
    [[ ! -d $checks/$1 ]] || cp -R "$checks/$1"/* "$1"
    echo "$program" >"$1/first.cpp"
    printf '%s\n' "#if !defined(NABLA_SEPARATE) || !defined($macro)" '#error' '#endif' "$program" >"$1/separate.cpp"
    printf '%s\n' '#include "nablatensor.hpp"' '#include <iostream>' \
        "int main() { std::cout << nabla::build_info() << '\\n'; }" >"$1/alone.cpp"
}

# expect ROUTE PROGRAM: the same instruction sets and numbers as from the copied header.
expect() {
    "$2" | diff expected -
    echo "$1: ok"
}

# expect_alone ROUTE PROGRAM: the same instruction sets, and the library was not built.
expect_alone() {
    "$2" | diff <(head -n 1 expected) -
    [[ ! -e $LIBRARY_COMMAND ]]
    echo "$1, the header alone: ok"
}

# expect_compiled ROUTE PROGRAM: in a debug build, the library was optimized, and the linker dropped what is not used.
expect_compiled() {
    [[ $(grep -e '^-O' "$LIBRARY_COMMAND" | tail -n 1) == -O2 ]]
    for flag in -fPIC -ffunction-sections "-D$macro"; do grep -qx -e "$flag" "$LIBRARY_COMMAND"; done
    rm "$LIBRARY_COMMAND"
    [[ $(nm "$LIBRARY_OBJECT") == *cholesky* && $(nm "$2") != *cholesky* ]]
    expect "$1, compiled once" "$2"
}

# cmake_route ROUTE PROJECT
cmake_route() {
    cmake --build "$2/build" >>log
    expect_alone "$1" "$2/build/alone"
    cmake --build "$2/build" --target separate >>log
    expect_compiled "$1" "$2/build/separate"
}

# The name and size of each of the library's functions.
functions_of() { nm --portability --defined-only "$1" | awk '$1 ~ /nabla/ && $2 ~ /[TW]/ { print $1, $4 }'; }

new_project copied
cp "$library/nablatensor.hpp" copied
compile -pthread -isystem system copied/first.cpp -o copied/first
copied/first | tee expected
grep -q "^NablaTensor $version, \(avx\|.*neon\)" expected
cp "$library/nablatensor.cpp" copied
compile -O2 -isystem system -c copied/nablatensor.cpp -o copied/nablatensor.o
compile -pthread -DNABLA_SEPARATE copied/first.cpp copied/nablatensor.o -o copied/separate
expect 'copied, compiled once' copied/separate
rm "$LIBRARY_COMMAND"

new_project dist
mkdir -p "$library/build/deps/include/doctest"
providing_xsimd make -C "$library" dist
mv "$library/build/dist/nablatensor.hpp" dist
rm -r "$library/build"
compile -pthread dist/first.cpp -o dist/first
expect dist dist/first
diff <(functions_of copied/first) <(functions_of dist/first)
functions_of dist/first | grep 'nabla6detail.*3Vec' >/dev/null

# Installed for one place and used from another.
providing_xsimd make -C "$library" install DESTDIR="$scratch/stage area" PREFIX=/opt/nabla
[[ ! -e $LIBRARY_COMMAND ]]
make -C "$library" install-compiled CPPFLAGS="-D$macro" DESTDIR="$scratch/stage area" PREFIX=/opt/nabla >>log
mv "stage area/opt/nabla" prefix
cmp dist/nablatensor.hpp prefix/include/nablatensor.hpp

# This user has an xsimd too, which keeps its own instruction set, and warnings that xsimd would not pass.
new_project pkg_config
export PKG_CONFIG_PATH=$scratch/prefix/share/pkgconfig
pkg-config --exact-version "$version" nablatensor
read -ra flags <<<"$(pkg-config --cflags --libs nablatensor)"
cat - <<<"#include <xsimd/xsimd.hpp>
$program
static_assert(xsimd::batch<float>::size == 4);" >pkg_config/first.cpp
compile -Wold-style-cast -Wundef -Wfloat-equal -isystem system pkg_config/first.cpp "${flags[@]}" -o pkg_config/first
expect pkg-config pkg_config/first
pkg-config --exact-version "$version" nablatensor-compiled
read -ra flags <<<"$(pkg-config --cflags --libs nablatensor-compiled)"
compile pkg_config/separate.cpp "${flags[@]}" -o pkg_config/separate
expect_compiled pkg-config pkg_config/separate
unset PKG_CONFIG_PATH

export CMAKE_BUILD_TYPE=Debug
new_project find_package
cmake -S find_package -B find_package/build -DCMAKE_PREFIX_PATH="$scratch/prefix" -DVERSION="$version" >>log
cmake_route find_package find_package

make -C "$library" uninstall PREFIX="$scratch/prefix" >>log
[[ -z $(find prefix "stage area" -type f -o -name 'nablatensor*') ]]

new_project fetch_content
providing_xsimd cmake -S fetch_content -B fetch_content/build -DURL="file://$library"
cmp dist/nablatensor.hpp fetch_content/build/_deps/nablatensor-build/package/include/nablatensor.hpp
cmake_route FetchContent fetch_content

new_project wrap
mkdir wrap/subprojects
printf '%s\n' '[wrap-git]' "url = file://$library" 'revision = main' '[provide]' \
    'dependency_names = nablatensor, nablatensor-compiled' >wrap/subprojects/nablatensor.wrap
providing_xsimd meson setup wrap/build wrap --force-fallback-for nablatensor -Dcpp_args="$CXXFLAGS" -Dversion="$version" \
    -Dnablatensor:macros="$macro"
cmp dist/nablatensor.hpp wrap/build/subprojects/nablatensor/package/include/nablatensor.hpp
meson compile -C wrap/build >>log
expect_alone Meson wrap/build/alone
meson compile -C wrap/build separate >>log
expect_compiled Meson wrap/build/separate

[[ -z $(find . -name doctest) ]]
