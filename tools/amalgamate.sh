#!/bin/sh
# Expands src/nablatensor.hpp into one header. Run it from the repository root.
#
# Usage: tools/amalgamate.sh OUTPUT [INCLUDE_DIR]
# With INCLUDE_DIR, the directory that holds xsimd/, xsimd is folded in too.
set -eu

output=${1:?usage: tools/amalgamate.sh OUTPUT [INCLUDE_DIR]}
draft=$output.$$.tmp
trap 'rm -f "$draft" "$draft.whole"' EXIT
trap 'exit 1' HUP INT TERM

export LC_ALL=C
awk -v xsimd_root="${2:-}" -f tools/amalgamate_syntax.awk -f tools/amalgamate_tags.awk -f tools/amalgamate.awk >"$draft.whole"
awk -f tools/amalgamate_syntax.awk -f tools/amalgamate_hide.awk "$draft.whole" >"$draft"

# An unchanged header keeps its time stamp, so nothing is rebuilt.
cmp -s "$draft" "$output" || mv "$draft" "$output"
