// The `descr` of an npy file, which may be anything that `numpy.dtype` takes.
#pragma once

#include "stored_array.hpp"

namespace nabla::detail {

/// Each line is a kind and a size, as NumPy itself writes them, and then their other spellings. A type whose size
/// depends on the platform is taken as on 64-bit Linux; were that wrong, the size of the file would not match.
inline constexpr char npy_spellings[] = "b1 ? bool bool_ bool8\n"
                                        "i1 b int8 byte\n"
                                        "u1 B uint8 ubyte\n"
                                        "i2 h int16 short\n"
                                        "u2 H uint16 ushort\n"
                                        "i4 i int32 intc\n"
                                        "u4 I uint32 uintc\n"
                                        "i8 l q n p int64 int int_ intp long longlong\n"
                                        "u8 L Q N P uint64 uint uintp ulong ulonglong\n"
                                        "f2 e float16 half\n"
                                        "f4 f float32 single\n"
                                        "f8 d float64 float float_ double\n"
                                        "f16 g float96 float128 longdouble\n"
                                        "c8 F complex64 csingle\n"
                                        "c16 D G complex complex128 complex256 cdouble clongdouble\n"
                                        "S a c T bytes bytes_ str str_ unicode\n"
                                        "O object object_\n"
                                        "V void\n"
                                        "M datetime64\n"
                                        "m timedelta64\n";

/// The kind and size for one of the spellings above, or else the same text.
NABLA_LAZY std::string_view usual_npy_spelling(std::string_view name) {
    std::string_view usual;
    for (const char* rest = npy_spellings; *rest; ++rest) {
        const std::string_view spelling(rest, std::strcspn(rest, " \n"));
        if (usual.empty()) usual = spelling;
        if (spelling == name) return usual;
        rest += spelling.size();
        if (*rest == '\n') usual = {};
    }
    return name;
}

NABLA_LAZY NABLA_COLD bool decline_npy_type(Input& input, const Word& descr, char kind, Index size) {
    if (kind == 'O')
        return input.decline("an object array is a pickle; convert it in Python: import numpy as np; ",
                             input.subject ? "np.savez('out.npz', **{k: v.tolist() for k, v in "
                                             "np.load('in.npz', allow_pickle=True).items()})"
                                           : "np.save('out.npy', np.load('in.npy', allow_pickle=True).tolist())");
    const char* name = "unknown";
    if (kind == 'c' && size > 0) name = size == 8 ? "complex64" : "complex128 or wider";
    if (kind == 'f' && size > 8) name = "long double";
    if (kind == 'U' || kind == 'S' || (kind == 'a' && size > 0)) name = "string";
    if (kind == 'M' || kind == 'm') name = kind == 'M' ? "datetime64" : "timedelta64";
    if (kind == 'V') name = "void, as structured and bfloat16 arrays are saved";
    return input.decline("dtype ", descr, " (", name, ") is not supported");
}

NABLA_LAZY bool find_npy_type(Input& input, const Word& descr, StoredArray& array) {
    std::string_view name = descr.text();
    array.big_endian = descr.start[0] == '>';
    if (descr.start[0] && std::strchr("<>|=", descr.start[0])) name.remove_prefix(1);
    if (name.find("64[") != std::string_view::npos)
        name.remove_suffix(name.size() - name.find('[')); // the unit of a time
    name = usual_npy_spelling(name);
    const char kind = name.empty() ? '\0' : name[0];
    const char* const end = name.data() + name.size();
    int size = 0;
    if (kind && std::from_chars(name.data() + 1, end, size).ptr != end) size = 0;
    for (const StoredType& type : stored_types)
        if (kind == type.kind && size == type.size) array.type = &type;
    return array.type || decline_npy_type(input, descr, kind, size);
}

} // namespace nabla::detail
