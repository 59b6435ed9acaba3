#!/usr/bin/env python3
"""Have NumPy and the safetensors package read what our savers write.

Usage, from the repository root, with those two and PyTorch installed:

    tools/read_back.py [COMPILER_FLAG...]

It compiles a program that loads each file that they wrote, and saves it again. Every dtype and rank must come back
with the same bits, and each npy file must be the very bytes that NumPy writes.
"""

import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

PROGRAM = """
#include <nablatensor.hpp>
using namespace nabla;
int main() {
    const TensorMap tensors = load_safetensors("theirs.safetensors");
    save_safetensors("ours.safetensors", tensors, load_safetensors_metadata("theirs.safetensors"));
    save_safetensors("none.safetensors", {});
    const TensorMap arrays = load_npz("theirs.npz");
    save_npz("ours.npz", arrays);
    detail::write_npz("ours64.npz", arrays, 1000); // with the fields of Zip64
    for (const auto& [name, x] : arrays) {
        save_npy(name + ".npy", x);
        if (x.rank() == 2) save_csv(name + ".csv", x, {"a", "b", "c"});
    }
}
"""
DTYPES = ["float32", "float64", "float16", "bfloat16", "int8", "uint8", "int32", "int64", "bool"]
SHAPES = [(), (0,), (5,), (2, 0, 3), (1201, 3), (2, 1, 3, 1, 2, 1, 2, 2)]
METADATA = {"format": "pt", 'q"\\\n\x00\x1f': "é 重 😀", "": ""}


def main() -> None:
    torch.manual_seed(0)
    tensors = {
        f"{name} {shape} é": (torch.rand(shape) * 200 - 100).relu().to(getattr(torch, name))
        for name in DTYPES
        for shape in SHAPES
    }
    arrays: dict[str, Any] = {name: x.numpy() for name, x in tensors.items() if x.dtype != torch.bfloat16}
    tensors |= {name: torch.ones(1) for name in METADATA}
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        save_file(tensors, folder / "theirs.safetensors", METADATA)
        np.savez_compressed(folder / "theirs.npz", **arrays)
        command = [os.environ.get("CXX", "c++"), "-std=c++17", "-pthread", *sys.argv[1:], "-I.", "-xc++", "-"]
        subprocess.run([*command, "-o", str(folder / "copy")], input=PROGRAM, text=True, check=True)
        subprocess.run([folder / "copy"], cwd=folder, check=True)

        ours = load_file(folder / "ours.safetensors")
        assert ours.keys() == tensors.keys()
        assert all(ours[name].dtype == x.dtype and torch.equal(ours[name], x) for name, x in tensors.items())
        opened: Any = safe_open(folder / "ours.safetensors", "pt")
        assert opened.metadata() == METADATA
        assert load_file(folder / "none.safetensors") == {}
        archives = [dict(np.load(folder / name)) for name in ("ours.npz", "ours64.npz")]
        for name, array in arrays.items():
            assert all(each[name].dtype == array.dtype and np.array_equal(each[name], array) for each in archives), name
            if array.ndim == 2:
                table = np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1)
                assert np.array_equal(table.astype(array.dtype), array), name
            expected = io.BytesIO()
            np.save(expected, array)
            assert np.array_equal(np.load(folder / f"{name}.npy"), array), name
            assert (folder / f"{name}.npy").read_bytes() == expected.getvalue(), name
    print(f"{len(tensors)} tensors and {len(arrays)} arrays came back as they were")


if __name__ == "__main__":
    main()
