#!/bin/sh
# Writes a source file that includes the given test files, and leaves it alone if it would not change. Compiled one by
# one, each test would read the header and instantiate the same templates again, which is most of the time that it
# takes. So no two test files may define the same name.
#
# Usage: tools/join_tests.sh OUTPUT FILE...
set -eu

output=${1:?usage: tools/join_tests.sh OUTPUT FILE...}
shift
mkdir -p "$(dirname "$output")"

cat >"$output.new" <<END
// From Clang 22 on, doctest would name tests by their lines, which clash once files are joined.
#if defined(__clang__) && __clang_major__ >= 22
#pragma clang diagnostic ignored "-Wc2y-extensions"
#define DOCTEST_COUNTER __COUNTER__
#endif
END
for file in "$@"; do
    echo "#include \"$file\" // NOLINT(bugprone-suspicious-include)" >>"$output.new"
done
if cmp -s "$output.new" "$output"; then rm "$output.new"; else mv "$output.new" "$output"; fi
