#!/bin/sh
# Checks that each header of src/ compiles alone, which means that it includes all that it uses. Run it from the
# repository root.
#
# Compiling them one by one would read the common headers hundreds of times. So Clang compiles them together, each as a
# submodule of one module: it reads every file once, and lets a submodule see only what that one includes.
#
# Usage: tools/check_parts.sh SCRATCH_DIR [COMPILER_FLAG...]
set -eu

scratch=${1:?usage: tools/check_parts.sh SCRATCH_DIR [COMPILER_FLAG...]}
shift
mkdir -p "$scratch"

# A file without "#pragma once" is text that others include more than once, and no part.
{
    echo 'module parts {'
    grep -rl '^#pragma once' "$PWD/src" | sort | sed 's/.*/module "&" { header "&" export * }/'
    echo '}'
} >"$scratch/parts.modulemap"

exec clang++-19 -std=c++17 "$@" -fmodules -fno-implicit-modules -fno-implicit-module-maps -fmodule-name=parts \
    -Xclang -fmodules-local-submodule-visibility -Xclang -emit-module -c -x c++ "$scratch/parts.modulemap" \
    -o "$scratch/parts.pcm"
