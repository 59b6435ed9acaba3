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
    elif ".pslli." in name or ".psrli." in name:
        vector = f"<{lanes} x i{bits}>"
        parameters = f"{vector} %a, i32 %count"
        lines = [
            f"%wide = {'zext' if bits == 64 else 'bitcast'} i32 %count to i{bits}",
            f"%first = insertelement {vector} undef, i{bits} %wide, i32 0",
            f"%counts = shufflevector {vector} %first, {vector} undef, <{lanes} x i32> zeroinitializer",
            f"%result = {'shl' if '.pslli.' in name else 'lshr'} {vector} %a, %counts",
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
