#!/usr/bin/env bash
# A shared library that is loaded and unloaded, by hosts that lack the library, have their own, or share theirs.
# shellcheck source=tests/packaging/common.sh
. "$(dirname "$0")/common.sh"

build() { compile -DNABLA_NO_SIMD -pthread -I "$library" "$@"; }
build "$checks/plugin/host.cpp" -ldl -o bare
build -DHOST_USES_LIBRARY -c "$checks/plugin/host.cpp"
build host.o -ldl -o own
build host.o -ldl -rdynamic -o sharing

# check unmapped|stays FLAG...
check() {
    build -fPIC -shared "${@:2}" "$checks/plugin/plugin.cpp" -o plugin.so
    for host in "${hosts[@]}"; do
        # malloc counts the blocks in a thread's cache as allocated.
        GLIBC_TUNABLES=glibc.malloc.tcache_count=0 "./$host" ./plugin.so "$1"
    done
    echo "plug-in with ${*:2}: ok"
}

hosts=(bare own sharing)
if [[ $($CXX --version) == *clang* ]]; then
    check unmapped -fvisibility=default
    check unmapped -fvisibility=hidden
else
    check unmapped -fvisibility=default -fno-gnu-unique
    check unmapped -fvisibility=hidden -fno-gnu-unique
    # A library stays for good once one of its unique symbols is in use. A sharing host may have them all itself.
    hosts=(bare own)
    check stays -fvisibility=default
fi

compile -pthread -I "$library" -isystem system -fPIC -shared "$checks/plugin/early.cpp" -o early.so
compile -pthread -I "$library" -isystem system -DPROGRAM "$checks/plugin/early.cpp" ./early.so -o early
./early
echo "static constructor of a linked library: ok"

unset NABLA_NUM_THREADS OMP_PROC_BIND OMP_PLACES GOMP_CPU_AFFINITY
one_core=$(awk '/^Cpus_allowed_list/ { print $2 + 0 }' /proc/self/status)
openmp=-fopenmp
[[ $($CXX --version) != *clang* ]] || openmp= # Clang's does not pin before main, and is a package of its own.
build $openmp "$checks/plugin/cores.cpp" -o cores
build -DPLUGIN -fPIC -shared "$checks/plugin/cores.cpp" -o cores.so
build -DHOST "$checks/plugin/cores.cpp" -ldl -o pinned_host
all_cores=$(./cores)
for program in cores pinned_host; do
    test "$(OMP_PROC_BIND=true "./$program" ./cores.so)" = "$all_cores"
    test "$(OMP_PROC_BIND=true taskset -c "$one_core" "./$program" ./cores.so)" = 1
done
echo "main thread pinned before the library is initialized: ok"
