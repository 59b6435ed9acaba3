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

new_project() {
    mkdir "$1"
    [[ ! -d $checks/$1 ]] || cp "$checks/$1"/* "$1"
    echo "$program" >"$1/first.cpp"
}

# expect ROUTE PROGRAM: the same instruction sets and numbers as from the copied header.
expect() {
    "$2" | diff expected -
    echo "$1: ok"
}

# The name and size of each of the library's functions.
functions_of() { nm --portability --defined-only "$1" | awk '$1 ~ /nabla/ && $2 ~ /[TW]/ { print $1, $4 }'; }

new_project copied
cp "$library/nablatensor.hpp" copied
compile -pthread -isystem system copied/first.cpp -o copied/first
copied/first | tee expected
grep -q "^NablaTensor $version, \(avx\|.*neon\)" expected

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
mv "stage area/opt/nabla" prefix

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
unset PKG_CONFIG_PATH

new_project find_package
cmake -S find_package -B find_package/build -DCMAKE_PREFIX_PATH="$scratch/prefix" -DVERSION="$version" >>log
cmake --build find_package/build >>log
expect find_package find_package/build/first

make -C "$library" uninstall PREFIX="$scratch/prefix" >>log
[[ -z $(find prefix "stage area" -type f -o -name 'nablatensor*') ]]

new_project fetch_content
providing_xsimd cmake -S fetch_content -B fetch_content/build -DURL="file://$library"
cmake --build fetch_content/build >>log
expect FetchContent fetch_content/build/first

new_project wrap
mkdir wrap/subprojects
printf '%s\n' '[wrap-git]' "url = file://$library" 'revision = main' '[provide]' 'dependency_names = nablatensor' \
    >wrap/subprojects/nablatensor.wrap
providing_xsimd meson setup wrap/build wrap --force-fallback-for nablatensor -Dcpp_args="$CXXFLAGS" -Dversion="$version"
meson compile -C wrap/build >>log
expect wrap wrap/build/first

[[ -z $(find . -name doctest) ]]
