#!/bin/sh
# Provides xsimd and doctest as DIR/include/xsimd and DIR/include/doctest: a link to the system's copy if that is
# recent enough, else a pinned version from conda-forge or from upstream. What is already there is kept.
#
# Usage: [CXX=compiler] tools/deps.sh DIR [xsimd]
# The second argument leaves out doctest, which only the tests need.
set -eu

XSIMD_VERSION=14.2.0
DOCTEST_VERSION=2.5.2

mkdir -p "${1:?usage: tools/deps.sh DIR [xsimd]}/include"
deps_dir=$(cd "$1" && pwd)
scratch=$deps_dir/scratch.$$
mkdir "$scratch"
trap 'rm -rf "$scratch"' EXIT
trap 'exit 1' HUP INT TERM

# system_copy HEADER MACRO_PREFIX MAJOR MINOR PATCH
# Prints the directory in which the compiler finds HEADER, if its version is at least the given one.
system_copy() {
    cat >"$scratch/probe.cpp" <<EOF
#include <$1>
#if $2_MAJOR * 1000000 + $2_MINOR * 1000 + $2_PATCH < $3 * 1000000 + $4 * 1000 + $5
#error too old
#endif
EOF
    # shellcheck disable=SC2086 # CXX and CPPFLAGS may hold several words.
    ${CXX:-c++} ${CPPFLAGS:-} -std=c++17 -E "$scratch/probe.cpp" >"$scratch/probe.ii" 2>/dev/null || return 1
    (cd "$(sed -n "s|^# 1 \"\(.*\)/$1\".*|\1|p" "$scratch/probe.ii" | head -n 1)" && pwd)
}

# from_conda_forge NAME VERSION
from_conda_forge() {
    installer=$(command -v micromamba || command -v mamba || command -v conda) || return 1
    # Only headers are wanted, so --no-deps leaves out the C++ runtime.
    "$installer" create --yes --quiet --no-deps --override-channels --channel conda-forge \
        --prefix "$scratch/$1-env" "$1=$2" >&2 &&
        cp -RL "$scratch/$1-env/include/$1" "$scratch/$1"
}

# from_upstream NAME ARCHIVE_URL HEADERS_IN_ARCHIVE
from_upstream() {
    curl --fail --silent --show-error --location --output "$scratch/$1.tar.gz" "$2" &&
        tar -xzf "$scratch/$1.tar.gz" -C "$scratch" &&
        mv "$scratch/$3" "$scratch/$1"
}

# provide NAME VERSION SYSTEM_INCLUDE_DIR ARCHIVE_URL HEADERS_IN_ARCHIVE
provide() {
    if [ -n "$3" ]; then
        echo "Using $1 from $3"
        ln -s "$3/$1" "$scratch/$1"
    else
        echo "Installing $1 $2 in $deps_dir"
        from_conda_forge "$1" "$2" || from_upstream "$1" "$4" "$5" || {
            echo "deps.sh: cannot download $1 $2; put its headers in $deps_dir/include/$1 and try again" >&2
            exit 1
        }
    fi
    # The headers move into place whole, so an interrupted run leaves nothing that looks finished.
    rm -f "$deps_dir/include/$1"
    mv "$scratch/$1" "$deps_dir/include/"
}

[ -d "$deps_dir/include/xsimd" ] ||
    provide xsimd "$XSIMD_VERSION" "$(system_copy xsimd/config/xsimd_config.hpp XSIMD_VERSION 13 0 0)" \
        "https://github.com/xtensor-stack/xsimd/archive/refs/tags/$XSIMD_VERSION.tar.gz" \
        "xsimd-$XSIMD_VERSION/include/xsimd"

[ "${2:-}" = xsimd ] || [ -d "$deps_dir/include/doctest" ] ||
    provide doctest "$DOCTEST_VERSION" "$(system_copy doctest/doctest.h DOCTEST_VERSION 2 4 9)" \
        "https://github.com/doctest/doctest/archive/refs/tags/v$DOCTEST_VERSION.tar.gz" \
        "doctest-$DOCTEST_VERSION/doctest"
