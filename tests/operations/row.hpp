// What a row of the table of operations holds. docs/testing.md tells how to add one.
#pragma once

#include "array.hpp"

namespace operations {

/// The dtype of the result, when all inputs that hold values have one dtype.
enum class Gives {
    Same,       ///< that dtype; such an operation only picks or moves elements, so it must be exact
    Arithmetic, ///< that dtype, but F32 for F16 and BF16
    Extreme,    ///< as Arithmetic, and exact
    Total,      ///< as Arithmetic for floats, and else I64
    Float,      ///< F64 for F64, and else F32
    Flags,      ///< always Bool
    Positions,  ///< always I64
    Single,     ///< always F32
    Double,     ///< always F64
};

/// What is unusual about a row. They combine with `|`.
enum Trait : unsigned {
    refuses_bool = 1,      ///< Bool inputs are a DTypeError
    many_roundings = 2,    ///< the result may be further than a few rounding errors from the reference
    falls_back = 4,        ///< in F32 on a device, it or its gradient has no shader and goes through the CPU
    shape_from_values = 8, ///< the shape of the result depends on values, so the call cannot be replayed on others
};

/// A call and its reference see up to five inputs, and the settings `s` of the case, such as axes.
#define OPERANDS(Type)                                                                                                 \
    [[maybe_unused]] const Type &x, [[maybe_unused]] const Type &y, [[maybe_unused]] const Type &z,                    \
        [[maybe_unused]] const Type &u, [[maybe_unused]] const Type &v, [[maybe_unused]] const Dims &s

/// Rows are constant data with plain function pointers, so that hundreds of them compile quickly.
struct Row {
    const char* name; ///< of the public function that the row is for
    const char* call; ///< as text
    Var (*on_vars)(OPERANDS(Var));
    Tensor (*on_tensors)(OPERANDS(Tensor));
    Array (*reference)(OPERANDS(Array));
    const char* cases; ///< the shapes, domains and settings to try, in the notation of cases.hpp
    Gives gives;
    unsigned traits = 0;
};

/// The arguments after the reference are the remaining members of Row.
#define ROW(name, call, reference, ...)                                                                                \
    Row {                                                                                                              \
        (#name), #call, [](OPERANDS(Var)) -> Var { return call; }, [](OPERANDS(Tensor)) -> Tensor { return call; },    \
            [](OPERANDS(Array)) -> Array { return reference; }, __VA_ARGS__                                            \
    }

} // namespace operations
