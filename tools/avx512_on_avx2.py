#!/usr/bin/env python3
"""A compiler that lets an AVX2 machine run our AVX-512 code, to check its results and not its speed.

    make test CXX=tools/avx512_on_avx2.py CXXFLAGS=-march=skylake-avx512    every kernel
    make test CXX=tools/avx512_on_avx2.py                                   those of `widest_call`

Clang turns nearly every intrinsic into portable LLVM IR, which can be built for another processor. The few that remain
are written out here. This reads the IR of Clang 14.
"""

import re
import subprocess
import sys
from pathlib import Path

TARGET = '"target-features"="+avx2,+fma,+bmi,+bmi2,+f16c,+popcnt,+lzcnt,+cx16"'


def sums_of_products(extend_a: str, count: int, bits: int, lanes: int) -> list[str]:
    """Multiplies `count` elements of %a and of the signed %b, and adds the neighbours of each of `lanes` into %sums."""
    narrow, wide, result = f"<{count} x i{bits}>", f"<{count} x i32>", f"<{lanes} x i32>"
    lines = [
        f"%wide_a = {extend_a} {narrow} %a to {wide}",
        f"%wide_b = sext {narrow} %b to {wide}",
        f"%products = mul {wide} %wide_a, %wide_b",
    ]
    terms, total = count // lanes, "zeroinitializer"
    for term in range(terms):
        picks = ", ".join(f"i32 {lane * terms + term}" for lane in range(lanes))
        lines += [
            f"%term{term} = shufflevector {wide} %products, {wide} undef, {result} <{picks}>",
            f"%sum{term} = add {result} {total}, %term{term}",
        ]
        total = f"%sum{term}"
    return [*lines, f"%sums = bitcast {result} {total} to {result}"]


def stand_in(name: str, declarations: set[str]) -> str:
    """The parameters and the body of a function that does what Intel's manual says of this intrinsic."""
    lanes, element, bits = (16, "float", 32) if ".ps." in name or ".d." in name else (8, "double", 64)
    vector = f"<{lanes} x {element}>"
    if ".max." in name or ".min." in name:
        parameters = f"{vector} %a, {vector} %b, i32 %rounding"
        lines = [
            f"%wins = fcmp {'ogt' if '.max.' in name else 'olt'} {vector} %a, %b",
            f"%result = select <{lanes} x i1> %wins, {vector} %a, {vector} %b",
        ]
    elif ".rndscale." in name:
        parameters = f"{vector} %a, i32 %control, {vector} %unused, i{lanes} %mask, i32 %rounding"
        lines = ["%mode = and i32 %control, 7"]
        result = "undef"
        for mode, function in enumerate(["nearbyint", "floor", "ceil", "trunc", "nearbyint"]):
            callee = f"@llvm.{function}.v{lanes}f{bits}"
            declarations.add(f"declare {vector} {callee}({vector})")
            lines += [
                f"%rounded{mode} = call {vector} {callee}({vector} %a)",
                f"%is{mode} = icmp eq i32 %mode, {mode}",
                f"%best{mode} = select i1 %is{mode}, {vector} %rounded{mode}, {vector} {result}",
            ]
            result = f"%best{mode}"
        lines.append(f"%result = bitcast {vector} {result} to {vector}")
    elif re.search(r"\.(pslli|psrli|psrai)\.", name):
        lanes, bits = (32, 16) if ".w." in name else (lanes, bits)
        vector = f"<{lanes} x i{bits}>"
        shift = "shl" if ".pslli." in name else "lshr" if ".psrli." in name else "ashr"
        parameters = f"{vector} %a, i32 %count"
        lines = [
            f"%wide = { {16: 'trunc', 32: 'bitcast', 64: 'zext'}[bits] } i32 %count to i{bits}",
            f"%first = insertelement {vector} undef, i{bits} %wide, i32 0",
            f"%counts = shufflevector {vector} %first, {vector} undef, <{lanes} x i32> zeroinitializer",
            f"%result = {shift} {vector} %a, %counts",
        ]
    elif ".cvtps2dq." in name:
        vector, parameters = "<16 x i32>", "<16 x float> %a, <16 x i32> %unused, i16 %mask, i32 %rounding"
        declarations.add("declare <16 x float> @llvm.nearbyint.v16f32(<16 x float>)")
        lines = [
            "%rounded = call <16 x float> @llvm.nearbyint.v16f32(<16 x float> %a)",
            "%result = fptosi <16 x float> %rounded to <16 x i32>",
        ]
    elif re.search(r"\.pmov\.d[bw]\.", name):
        vector = "<16 x i8>" if ".db." in name else "<16 x i16>"
        parameters = f"<16 x i32> %a, {vector} %unused, i16 %mask"
        lines = [f"%result = trunc <16 x i32> %a to {vector}"]
    elif ".vcvtps2ph." in name:
        vector, parameters = "<16 x i16>", "<16 x float> %a, i32 %rounding, <16 x i16> %unused, i16 %mask"
        lines = [
            "%halves = fptrunc <16 x float> %a to <16 x half>",
            "%result = bitcast <16 x half> %halves to <16 x i16>",
        ]
    elif ".pmaddw.d." in name:
        vector, parameters = "<16 x i32>", "<32 x i16> %a, <32 x i16> %b"
        lines = [*sums_of_products("sext", 32, 16, 16), "%result = bitcast <16 x i32> %sums to <16 x i32>"]
    elif ".pmaddubs.w." in name:
        vector, parameters = "<32 x i16>", "<64 x i8> %a, <64 x i8> %b"
        declarations.add("declare <32 x i16> @llvm.sadd.sat.v32i16(<32 x i16>, <32 x i16>)")
        lines = [
            *sums_of_products("zext", 64, 8, 32),
            *(f"%short{i} = trunc <32 x i32> %term{i} to <32 x i16>" for i in range(2)),
            "%result = call <32 x i16> @llvm.sadd.sat.v32i16(<32 x i16> %short0, <32 x i16> %short1)",
        ]
    elif ".vpdpbusd" in name:
        vector, parameters = "<8 x i64>", "<8 x i64> %first, <8 x i64> %second, <8 x i64> %third"
        lines = [
            "%a = bitcast <8 x i64> %first to <64 x i8>",
            "%b = bitcast <8 x i64> %second to <64 x i8>",
            "%start = bitcast <8 x i64> %third to <16 x i32>",
            *sums_of_products("zext", 64, 8, 16),
            "%total = add <16 x i32> %start, %sums",
            "%result = bitcast <16 x i32> %total to <8 x i64>",
        ]
    else:
        sys.exit(f"avx512_on_avx2.py: there is no stand-in for the intrinsic {name}")
    head = f"define internal {vector} @stand_in.{name}({parameters}) {TARGET} {{"
    return "\n".join([head, *lines, f"ret {vector} %result", "}\n"])


def lowered(code: str) -> str:
    code = re.sub(r'"target-features"="[^"]*"', TARGET, code)
    code = re.sub(r'"target-cpu"="[^"]*"', '"target-cpu"="haswell"', code)
    # The library finds the processor's answer already there, and so never asks.
    code = re.sub(r"(known_vector_bits.* global i32) 0,", r"\1 512,", code)
    code = re.sub(r"(known_byte_dots.* global i32) -1,", r"\1 512,", code)
    code = re.sub(r'asm "vpdpbusd [^"]*", "[^"]*"(\(.*\)) #\d+.*', r"@llvm.x86.avx512.vpdpbusd\1", code)
    # `fenced` asks for a register of 512 bits.
    fence = r'(?:tail )?call (<16 x float>|<8 x double>) asm "", "=v,0[^"]*"\(\1 (.*?)\) #\d+.*'
    code = re.sub(fence, r"bitcast \1 \2 to \1", code)
    names = sorted(set(re.findall(r"@llvm\.x86\.(avx512[\w.]*)", code)))
    code = re.sub(r"declare .*@llvm\.x86\.avx512.*", "", code).replace("@llvm.x86.avx512", "@stand_in.avx512")
    declarations: set[str] = set()
    code += "".join(stand_in(name, declarations) for name in names)
    return code + "\n".join(line for line in sorted(declarations) if line not in code)


def main(arguments: list[str]) -> int:
    sources = [argument for argument in arguments if argument.endswith(".cpp")]
    if len(sources) != 1:
        return subprocess.call(["clang++", *arguments])
    output = arguments[arguments.index("-o") + 1]
    code = Path(output + ".ll")
    quiet = "-Wno-unused-command-line-argument"
    if status := subprocess.call(["clang++", *arguments, quiet, "-S", "-emit-llvm", "-o", code]):
        return status
    code.write_text(lowered(code.read_text()))
    rest = [str(code) if argument == sources[0] else argument for argument in arguments]
    status = subprocess.call(["clang++", *rest, quiet, "-O0", "-march=haswell", "-Xclang", "-disable-llvm-passes"])
    code.unlink()
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
