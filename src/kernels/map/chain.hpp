// Several elementwise operations as one short program, in plain data. graph/fusion/ makes these, and chain_tiles.hpp
// runs them.
//
//     sin(a * b + 1) * a         Load a; Mul b; Add 1; Store t; End
//                                Call sin: t = sin(t)
//                                Load t; Mul a; StoreLast y; End
//
// The most common operations work on an accumulator, which is a handful of vector registers. Any other calls
// the operation's usual kernel, on a tile that is short enough to stay in the first-level cache. Each step rounds as
// the operation alone would, so a chain gives the same bits as its operations one after another.
#pragma once

#include "map.hpp"

namespace nabla::detail {

struct ChainStep {
    enum class Code : std::uint8_t {
        // These combine the accumulator with `inputs[0]`.
        Load,
        Add,
        Sub,
        SubFrom,
        Mul,
        Div,
        DivInto,
        Maximum,
        Minimum,
        ReluBackward,
        AddScaled, ///< this and the next first multiply their operand by the number in `inputs[1]`
        MulScaled,
        // These need only the accumulator.
        Neg,
        Abs,
        Square,
        Sqrt,
        Relu,
        Exp, ///< this and the next two only in F32
        Sigmoid,
        Tanh,
        End, ///< follows each run of steps on the accumulator, which is then lost
        // These write it to `inputs[0]`.
        Store,
        StoreLast, ///< no later step reads it, so it may pass by the caches
        Total,     ///< adds up each row, and adds that to the one element there
        // These go from `inputs` to `output`.
        Call,
        Convert,
    };

    MapKernel kernel; ///< of a Call
    Code code;
    std::uint8_t operation; ///< of a Call: the number of the elementwise operation
    DType dtype;            ///< that it computes in, or converts from
    DType result;
    std::uint8_t output;
    std::uint8_t inputs[max_arity];
};

/// It holds no address but those of kernels, so it can be copied as bytes, for one into an instruction's attributes.
struct Chain {
    static constexpr int max_inputs = 24, max_outputs = 8, max_numbers = 23, max_temporaries = 12, max_steps = 96;
    static constexpr int max_arrays = max_inputs + max_outputs;

    /// Steps name their operands by slots. The inputs come first, and the outputs right after them.
    static constexpr int first_number = max_arrays, first_temporary = first_number + max_numbers;
    static constexpr int no_slot = first_temporary + max_temporaries;

    std::uint8_t inputs, outputs, numbers, temporaries, step_count;
    std::uint8_t passes;       ///< over a tile: its runs on the accumulator, and its other steps
    std::uint8_t element_size; ///< of the widest dtype in it
    std::uint8_t cost;         ///< of an element, as in MapTask
    DType dtypes[max_arrays];
    alignas(8) char number_bytes[max_numbers][8];
    ChainStep steps[max_steps];

    int arrays() const { return inputs + outputs; }
    bool stays_in_registers() const { return passes == 1 && steps[0].code < ChainStep::Code::Call; }
};

} // namespace nabla::detail
