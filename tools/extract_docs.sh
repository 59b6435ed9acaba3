#!/bin/sh
# Turns the C++ blocks of Markdown pages into programs in OUTPUT_DIR, replacing those that were there.
#
# Usage: tools/extract_docs.sh OUTPUT_DIR PAGE...
#
# - A "cpp" block that contains `int main` is a program as it stands.
# - The other "cpp" blocks of a page become one program with a function each, after the header, <iostream> and
#   `using namespace nabla`. Their own #include lines move to the top.
# - In a table column whose heading is "C++", each span of code continues the function of the last "cpp" block. One that
#   ends in a semicolon, or in braces behind one, is a statement, and any other an expression.
# - A "cpp file=PATH" block is not compiled: it must be a verbatim run of whole lines of that file.
set -eu

output_dir=${1:?usage: tools/extract_docs.sh OUTPUT_DIR PAGE...}
shift
mkdir -p "$output_dir"
rm -f "$output_dir"/*.cpp

status=0
for page in "$@"; do
    awk -v stem="$output_dir/$(printf %s "${page%.md}" | tr / -)" -f tools/extract_docs.awk "$page" || status=1
done
exit "$status"
