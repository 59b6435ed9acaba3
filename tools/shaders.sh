#!/bin/sh
# Compiles src/vulkan/shaders/ and writes the SPIR-V as a C++ header. It needs glslang-tools and spirv-tools.
#
# Usage, from the repository root: tools/shaders.sh OUTPUT
set -eu

output=${1:?usage: tools/shaders.sh OUTPUT}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Each elementwise operation states its number and its GLSL in its own struct.
awk '/OpNames names\{/ { number = $0; sub(/.*names\{/, "", number); sub(/,.*/, "", number) }
     /^ *NABLA_GLSL\("/ { split($0, pieces, "\"")
                          print "#if HAS_OPERATION(" number ")\ncase " number ": return " pieces[2] ";\n#endif" }' \
    src/ops/*.hpp src/nn/*.hpp >"$scratch/operations_generated.glsl"

# embed NAME SOURCE [FLAG]
embed() {
    glslangValidator --quiet --target-env vulkan1.1 -g0 -I"$scratch" ${3:+"$3"} "$2" -o "$scratch/code" >&2
    spirv-val --target-env vulkan1.1 "$scratch/code"
    # See src/vulkan/shaders/floats.glsl. An infinity or a NaN is printed with the exponent 128.
    if spirv-dis "$scratch/code" | grep -E 'NoContraction|SignedZeroInfNanPreserve|OpIsNan|OpIsInf|OpConstant .*p\+128' >&2; then
        echo "$2 relies on how a driver's compiler treats floats" >&2
        exit 1
    fi
    echo "inline constexpr std::uint32_t $1[] = {"
    od -An -v -tu4 "$scratch/code" | awk '{ for (i = 1; i <= NF; i++) printf "%s,", $i }' | sed 's/,/, /g' |
        fold -s -w 150 | tr -d ' '
    printf '\n};\n'
}

{
    printf '%s\n' '// Generated from src/vulkan/shaders/ by tools/shaders.sh. Do not edit it.' '#pragma once' '' \
        '#include "../core/config.hpp"' '' '#ifdef NABLA_VULKAN' 'namespace nabla::detail::vulkan::spirv {' \
        '// clang-format off'
    for source in src/vulkan/shaders/*.comp; do
        name=$(basename "$source" .comp)
        embed "$name" "$source"
        if grep -q "spirv::${name}_by_subgroups" src/device/*.hpp; then
            embed "${name}_by_subgroups" "$source" -DSUBGROUPS
        fi
    done
    embed further_map src/vulkan/shaders/map.comp -DFURTHER
    printf '%s\n' '// clang-format on' '} // namespace nabla::detail::vulkan::spirv' '#endif'
} >"$scratch/header"
cp "$scratch/header" "$output"
