#!/usr/bin/env bash
# Builds and runs tests on each target, one after another. portability.mk calls it, from the repository root.
#
# Usage: BUILD=dir HEADER_DIR=dir DEPS_DIR=dir tests/portability/run.sh quick|long [TARGET...]
set -uo pipefail

xsimd="-isystem $DEPS_DIR/include"
old_xsimd="-isystem $BUILD/old-xsimd/usr/include"
xsimd_13="-isystem $BUILD/xsimd-13.0"
bare='-fno-exceptions -fno-rtti'
mingw="x86_64-w64-mingw32-g++-posix -static -Wa,-mbig-obj -include windows.h $xsimd"
# Debian has no libraries for Windows on ARM, but the headers of x86-64 MinGW serve it too.
mingw_cxx=/usr/lib/gcc/x86_64-w64-mingw32/12-posix/include/c++
mingw_arm="clang++-19 --target=aarch64-w64-windows-gnu -nostdlibinc -isystem $mingw_cxx $xsimd"
mingw_arm+=" -isystem $mingw_cxx/x86_64-w64-mingw32 -idirafter /usr/share/mingw-w64/include -include windows.h"
emscripten="em++ -sWASM_ASYNC_COMPILATION=0 -sNODERAWFS -sEXIT_RUNTIME $xsimd"

# "small" and "whole" are check.cpp at -O0, "tuned" is all of it at -O2, and "suite" adds the unit tests to that.
# "vectors" is vectors.cpp, which takes seconds.
# "bytes" is bytes.cpp, which is run on each CPU=SET of the row, and must find that set to be the best.
# A row fails unless the library names its instruction set, and for "vectors" its layer.
# A row with no runner is only compiled.
table="
name          quick   long    runner       set                 compiler
gcc           -       tuned   env          avx2+fma            g++ -std=c++17 $xsimd $bare
gcc-20        small   tuned   env          scalar              g++ -std=c++20 -DNABLA_NO_SIMD -DNABLA_NO_THREADS -DNABLA_NO_IO $bare
old-xsimd     small   suite   env          avx2+fma            g++ -std=c++20 $old_xsimd
no-xsimd-avx  -       tuned   env          avx2+fma            g++ -std=c++17 -mavx2 -mfma
no-xsimd-512  vectors tuned   env          avx512/compiler     tools/avx512_on_avx2.py -std=c++17 -march=skylake-avx512
no-xsimd-sse2 vectors tuned   env          sse2/compiler       g++ -std=c++17 $xsimd -DNABLA_NO_XSIMD -DNABLA_NO_DISPATCH
no-xsimd-neon vectors suite   qemu-aarch64 arm64+neon/compiler aarch64-linux-gnu-g++ -std=c++17 -static
no-xsimd-wasm vectors tuned   node         wasm/compiler       $emscripten -std=c++17 -DNABLA_NO_XSIMD -msimd128 $bare
wide          vectors vectors env          avx512/xsimd        tools/avx512_on_avx2.py -std=c++17 $xsimd
bytes-x86     bytes   bytes   qemu-x86_64  Nehalem=plain,max=vectors g++ -std=c++17
bytes-wide    bytes   bytes   env          any=wide-dot        tools/avx512_on_avx2.py -std=c++17
bytes-neon    bytes   bytes   qemu-aarch64 cortex-a72=vectors,cortex-a76=dot aarch64-linux-gnu-g++ -std=c++17 -static
xsimd-13      whole   tuned   env          avx2+fma            g++ -std=c++17 $xsimd_13
clang-14      small   tuned   env          sse2                clang++-14 -std=c++17 $xsimd -DNABLA_NO_DISPATCH -DNABLA_NO_HEAP -DTRANSFORMS $bare
clang-14-20   small   tuned   env          sse2                clang++-14 -std=c++20 $xsimd -fms-extensions -include tests/portability/not_gnu.hpp
clang-19      small   tuned   env          avx2+fma            clang++-19 -std=c++17 $bare
clang-19-20   small   suite   env          avx2+fma            clang++-19 -std=c++20 $xsimd
aarch64       whole   suite   qemu-aarch64 arm64+neon          aarch64-linux-gnu-g++ -std=c++17 $xsimd -static
armv7         whole   suite   qemu-arm     arm32+neon          arm-linux-gnueabihf-g++ -std=c++17 $xsimd -static -mfpu=neon -Wno-psabi -DTRANSFORMS
armv7-vfp     -       tuned   qemu-arm     scalar              arm-linux-gnueabihf-g++ -std=c++17 $xsimd -static -Wno-psabi
riscv64       small   suite   qemu-riscv64 scalar              riscv64-linux-gnu-g++ -std=c++17 $xsimd -static
wasm          whole   suite   node         wasm                $emscripten -std=c++17 -msimd128 -fexceptions -sALLOW_MEMORY_GROWTH
wasm-scalar   -       tuned   node         scalar              $emscripten -std=c++17 $bare
mingw         small   suite   wine         avx2+fma            $mingw -std=c++17
mingw-vulkan  -       whole   wine         scalar              $mingw -std=c++20 -DNABLA_NO_SIMD -DNABLA_VULKAN
mingw-avx     -       tuned   wine         avx2+fma            $mingw -std=c++17 -mavx2 -mfma
mingw-arm     small   tuned   -            arm64+neon          $mingw_arm -std=c++17 -c
"

# build_and_run PROGRAM ARGUMENT FLAG_OR_SOURCE...
build_and_run() {
    local program=$BUILD/$name/$1.exe argument=$2
    [[ $runner != node ]] || program=${program%exe}js
    [[ $runner == node ]] || set -- "$@" -pthread
    # shellcheck disable=SC2086 # The compiler comes with its flags.
    $compiler -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror -I"$HEADER_DIR" -I. -idirafter "$BUILD/include" \
        "${@:3}" -o "$program" && { [[ $runner == - ]] || "$runner" "$program" "$argument"; }
}

run_vectors() { build_and_run vectors "$set" -O0 tests/portability/vectors.cpp; }
run_bytes() {
    runner=- build_and_run bytes "" -O1 tests/portability/bytes.cpp || return
    local pair
    for pair in ${set//,/ }; do QEMU_CPU=${pair%=*} "$runner" "$BUILD/$name/bytes.exe" "${pair#*=}" || return; done
}
run_small() { build_and_run check "${set%/*}" -O0 -DSMALL tests/portability/check.cpp; }
run_whole() { build_and_run check "${set%/*}" -O0 tests/portability/check.cpp; }
run_tuned() { build_and_run check "${set%/*}" -O2 tests/portability/check.cpp; }
run_suite() {
    tools/join_tests.sh "$BUILD/$name/unit.cpp" tests/test_*.cpp
    local argument=--no-intro
    # qemu 7.2 fails an assertion of its own when a child of fork starts a thread.
    [[ $runner != qemu-* ]] || argument='-tce=a child of fork*'
    run_tuned && build_and_run unit "$argument" -O1 "$BUILD/$name/unit.cpp" tests/main.cpp
}

length=${1:?usage: tests/portability/run.sh quick|long [TARGET...]}
shift
for name; do grep -q "^$name " <<<"$table" || { echo "no target '$name'; the table is:$table" >&2 && exit 2; }; done

# Headers that every target may see, without xsimd or the host's C library beside them.
mkdir -p "$BUILD/include"
ln -sfn "$(realpath "$DEPS_DIR/include/doctest")" "$BUILD/include/doctest"
ln -sfn /usr/include/vulkan "$BUILD/include/vulkan"
ln -sfn /usr/include/vk_video "$BUILD/include/vk_video"
WINEPREFIX=$(realpath "$BUILD")/wine
export NODE_PATH=/usr/share/nodejs # where Debian keeps the modules that Emscripten needs at -O2
export WINEPREFIX WINEDEBUG=-all WINEDLLOVERRIDES=mscoree,mshtml= LC_ALL=C.UTF-8

failed=()
while read -r -u 3 name quick long runner set compiler; do
    if [[ $length == quick ]]; then kind=$quick; else kind=$long; fi
    [[ $kind != - && ($# == 0 || " $* " == *" $name "*) ]] || continue
    mkdir -p "$BUILD/$name"
    TIMEFORMAT="---- $name, $kind: %U + %S s"
    time "run_$kind" || failed+=("$name")
done 3< <(tail -n +3 <<<"$table" | grep .)
((${#failed[@]} == 0)) || { echo "failed: ${failed[*]}" >&2 && exit 1; }
