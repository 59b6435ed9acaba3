#!/usr/bin/env bash
# With NABLA_SEPARATE, a missing implementation, or one with other macros, stops the linker with words that say so.
# shellcheck source=tests/packaging/common.sh
. "$(dirname "$0")/common.sh"

echo '#include "nablatensor.hpp"
int main() {}' >first.cpp

link() { compile -pthread -I "$library" -DNABLA_SEPARATE -Wl,--gc-sections first.cpp "$@" 2>errors; }

ln -s "$LIBRARY_OBJECT" nabla.o
link nabla.o
for mistake in '' 'nabla.o -DNABLA_NO_HEAP' 'nabla.o -DNABLA_NO_IO'; do
    # shellcheck disable=SC2086 # It holds several words.
    if link $mistake; then echo "it links with '$mistake'" >&2 && exit 1; fi
    grep -q one_file_must_define_NABLA_IMPLEMENTATION_with_the_same errors
done
echo "separate: ok"
