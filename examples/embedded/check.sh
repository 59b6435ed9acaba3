#!/bin/sh
# Runs a program on an emulated Cortex-M4, and fails if it fails, has too much code or links malloc.
# Code is all of flash but the section .files. The linker script enforces the limit on RAM.
#
# Usage: examples/embedded/check.sh PROGRAM.elf MOST_KIB_OF_CODE
set -eu

program=${1:?usage: examples/embedded/check.sh PROGRAM.elf MOST_KIB_OF_CODE}
limit=$((${2:?give the most KiB of code} * 1024))

echo "$program"
timeout 120 qemu-system-arm -machine mps2-an386 -display none -semihosting -kernel "$program"

files=$(arm-none-eabi-size -A "$program" | awk '$1 == ".files" { print $2 }')
code=$(($(arm-none-eabi-size "$program" | awk 'NR == 2 { print $1 + $2 }') - ${files:-0}))
ram=$(arm-none-eabi-size "$program" | awk 'NR == 2 { print $2 + $3 }')
echo "code: $code of $limit bytes; files: ${files:-0} bytes; RAM, with all of the arena and the stack: $ram bytes"
if [ "$code" -gt "$limit" ]; then
    echo "$program has too much code" >&2
    exit 1
fi

symbols=$(arm-none-eabi-nm "$program")
if echo "$symbols" | grep -E ' _?(malloc|calloc|realloc|free|sbrk)(_r)?$'; then
    echo "$program links the heap" >&2
    exit 1
fi
