#!/usr/bin/env python3
"""Have NumPy, PyTorch and the safetensors package write the files that our loaders are tested on.

Usage, from the repository root, with those three installed:

    tools/file_fixtures.py tests/data

The files named ours_* there come from our own savers, and are never written again: every later version must open them.
"""

import io
import sys
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file

ODD_NAME = 'a "quoted"\\ name\n\x01 é 重 😀 ' + "long" * 20
NUMPY_TYPES = ["b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]


def extremes(code: str) -> NDArray[Any]:
    """The lowest value of an integer type, 1, and the highest that I64 holds; for floats -1.5, 1 and infinity."""
    dtype = np.dtype(code)
    if dtype.kind == "b":
        return np.array([False, True, True])
    if dtype.kind == "f":
        return np.array([-1.5, 1, np.inf], dtype)
    return np.array([np.iinfo(dtype).min, 1, min(np.iinfo(dtype).max, 2**63 - 1)], dtype)


def write_numpy(folder: Path) -> None:
    cube = np.arange(24, dtype="<f4").reshape(2, 3, 4)
    for major, array in enumerate([cube, np.asfortranarray(cube), np.asfortranarray(cube.astype(">i2"))], 1):
        with (folder / f"version{major}.npy").open("wb") as file:
            np.lib.format.write_array(file, array, version=(major, 0))
    np.save(folder / "complex.npy", np.zeros(2, np.complex64))
    np.save(folder / "structured.npy", np.zeros(2, [("x", "f4"), ("y", "i4")]))
    np.save(folder / "object.npy", np.array([1, 2.5], dtype=object))
    typed: dict[str, Any] = {order + code: extremes(order + code) for code in NUMPY_TYPES for order in "<>"}
    np.savez(folder / "types.npz", **typed)
    shaped: dict[str, Any] = {"cube": cube, "scalar": np.float64(2.5), "empty": np.zeros((2, 0), "i4"), "é/重": cube.T}
    np.savez(folder / "stored.npz", **shaped)
    np.savez_compressed(folder / "compressed.npz", zeros=np.zeros(1 << 18, "f4"), **shaped)
    # With this limit lowered, Python writes the records that it otherwise keeps for archives beyond 2 GiB.
    with mock.patch.object(zipfile, "ZIP64_LIMIT", 100):
        np.savez(folder / "zip64.npz", **shaped)


def npy_bytes(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def write_mixed(path: Path) -> None:
    """Two arrays of numbers, among members that no tensor can hold."""
    members: dict[str, Any] = {
        "names": np.array(["cat", "dog"]),
        "x": np.array([1.5, 2.5]),
        "bytes": np.array([b"cat"]),
        "settings": {"rate": 0.1},
        "complex": np.zeros(2, np.complex64),
        "dates": np.array(["2020-01-01"], "datetime64[D]"),
        "records": np.zeros(2, [("x", "f4"), ("y", "i4")]),
        "seed": np.array([1, 2**64 - 1], np.uint64),
        "deep": np.zeros((1,) * 9),
    }
    np.savez_compressed(path, **members)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(zipfile.ZipInfo("notes.txt"), "Some words.")
        archive.writestr(zipfile.ZipInfo("folder/"), "")
        archive.writestr(zipfile.ZipInfo("bare"), npy_bytes(np.array([7])))


def write_deflated(path: Path) -> None:
    """One array under each of zlib's ways to compress. It has rare bytes, far matches, and patterns of short periods."""
    i = np.arange(120_000, dtype=np.int64)
    place = i % 32_000
    noise = place * place * 2654435761 >> 16 & 0xFF
    values = np.where(place < 3000, noise >> place % 8, i % (1 + i // 4000 % 12)).astype(np.uint8)
    ways = {
        "stored": (0, zlib.Z_DEFAULT_STRATEGY, 5000),
        "fast": (1, zlib.Z_DEFAULT_STRATEGY, 120_000),
        "best": (9, zlib.Z_DEFAULT_STRATEGY, 120_000),
        "fixed": (9, zlib.Z_FIXED, 120_000),
        "literal": (9, zlib.Z_HUFFMAN_ONLY, 9000),
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, (level, strategy, size) in ways.items():
            compressor = zlib.compressobj(level, zlib.DEFLATED, -15, 8, strategy)
            with mock.patch.object(zipfile, "_get_compressor", return_value=compressor):
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), npy_bytes(values[:size]), zipfile.ZIP_DEFLATED)


def write_spellings(path: Path) -> None:
    """Each name and letter that NumPy has for one of our types, and then how it writes that type itself."""
    letters = [order + letter for letter in "?bBhHiIlLqQnNpPefd" for order in ["", "|", ">"]]
    with warnings.catch_warnings(action="ignore"):
        usual = {name: np.dtype(name).str for name in [*np.sctypeDict, *letters, "=f4", "f04"]}
    path.write_text("".join(f"{name} {code}\n" for name, code in usual.items() if code[1:] in NUMPY_TYPES))


def write_float8(path: Path) -> None:
    """Every byte in each 8-bit format, beside the float32 that PyTorch makes of it."""
    tensors = {}
    for name in ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"]:
        tensors[name] = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{name}")).reshape(2, 128)
        tensors[f"{name} widened"] = tensors[name].float()
    save_file(tensors, path)


def write_torch(folder: Path) -> None:
    tensors = {code: torch.from_numpy(extremes(code)) for code in NUMPY_TYPES}
    tensors["bf16"] = tensors["f4"].bfloat16()
    tensors["scalar"] = torch.tensor(2.5)
    tensors["empty"] = torch.zeros(2, 0)
    tensors[ODD_NAME] = torch.arange(24.0).reshape(2, 3, 4)
    save_file(tensors, folder / "types.safetensors", {"scalar": ODD_NAME})
    for name, is_zip in [("zip.pt", True), ("legacy.pt", False)]:
        buffer = io.BytesIO()
        torch.save({"weight": torch.ones(2)}, buffer, _use_new_zipfile_serialization=is_zip)
        (folder / name).write_bytes(buffer.getvalue())


if __name__ == "__main__":
    data = Path(sys.argv[1])
    write_numpy(data)
    write_mixed(data / "mixed.npz")
    write_deflated(data / "deflated.npz")
    write_spellings(data / "spellings.txt")
    write_float8(data / "float8.safetensors")
    write_torch(data)
