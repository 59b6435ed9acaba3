#!/bin/sh
# Joins test files into DIR/unit1.cpp and DIR/unit2.cpp, which are left alone if they would not change. Compiled one by
# one, each file would instantiate and optimize the same kernels again, and that is most of the time that tests take.
# So no two test files may define the same name. The second unit is there to use a second core, and stays empty with
# JOBS=1.
#
# Usage: [JOBS=n] tools/test_units.sh DIR FILE...
set -eu

directory=${1:?usage: tools/test_units.sh DIR FILE...}
shift
mkdir -p "$directory"
first_share=$(($(cat "$@" </dev/null | wc -l) / (${JOBS:-2} > 1 ? 2 : 1)))

tee "$directory/unit1.new" >"$directory/unit2.new" <<EOF
// From Clang 22 on, doctest would name tests by their lines, which clash once files are joined.
#if defined(__clang__) && __clang_major__ >= 22
#pragma clang diagnostic ignored "-Wc2y-extensions"
#define DOCTEST_COUNTER __COUNTER__
#endif
EOF
lines=0
for file in "$@"; do
    length=$(wc -l <"$file")
    unit=$((lines + length / 2 < first_share ? 1 : 2))
    lines=$((lines + length))
    echo "#include \"$file\" // NOLINT(bugprone-suspicious-include)" >>"$directory/unit$unit.new"
done
for unit in "$directory/unit1" "$directory/unit2"; do
    if cmp -s "$unit.new" "$unit.cpp"; then rm "$unit.new"; else mv "$unit.new" "$unit.cpp"; fi
done
