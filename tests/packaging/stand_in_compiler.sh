#!/usr/bin/env bash
# The compiler that routes.sh gives to each build system. Compiling the library for every route would take minutes, so
# nablatensor.cpp is only preprocessed, its command goes to LIBRARY_COMMAND, and its object is a copy of LIBRARY_OBJECT.
set -eu
read -ra compiler <<<"$REAL_CXX"

[[ " $* " == *[/\ ]'nablatensor.cpp '* ]] || exec "${compiler[@]}" "$@"
printf '%s\n' "$@" >"$LIBRARY_COMMAND"
output=$(grep -A 1 -x -e -o "$LIBRARY_COMMAND" | tail -n 1)
"${compiler[@]}" "$@" -Wno-unused-command-line-argument -E
grep -q 'one_file_must_define_NABLA_IMPLEMENTATION_with_the_same(.*) {' "$output"
cp "$LIBRARY_OBJECT" "$output"
