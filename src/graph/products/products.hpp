// The pass for products and convolutions: it has their steady weights packed, and gives them the elementwise chain
// that follows.
#pragma once

#include "../fusion/epilogues.hpp"
#include "../tiny/limits.hpp"
#include "batch_norm.hpp"
#include "step.hpp"

namespace nabla::detail {

template <class = void>
class ProductFuser {
public:
    explicit ProductFuser(Trace& trace)
        : trace_(trace), is_steady_(steady_values(trace)), epilogues_(trace), packings_(trace.instructions.size()) {}

    void run() {
        // A step takes the place of the last instruction that it holds, and its weights are packed just before.
        const std::size_t count = trace_.instructions.size();
        List<std::size_t> step_at = repeated(count, no_value);
        List<Instruction> steps;
        for (std::size_t position = 0; position < count; ++position) {
            std::size_t last = position;
            std::optional<Instruction> step = fused(trace_.instructions[position], last);
            if (!step) continue;
            step_at[last] = steps.size();
            steps.push_back(std::move(*step));
        }
        if (steps.empty()) return;
        List<Instruction> old = std::move(trace_.instructions);
        for (std::size_t position = 0; position < count; ++position) {
            Instruction& instruction = step_at[position] == no_value ? old[position] : steps[step_at[position]];
            if (step_at[position] != no_value) add_packing(instruction.inputs[FusedProduct::Packed]);
            trace_.instructions.push_back(std::move(instruction));
        }
        drop_unused(trace_);
    }

private:
    const Body& at(const Use& use) const { return body(trace_[use.value]); }

    /// The step for this instruction, if it gains by one. `last` becomes the position where the chain ends.
    std::optional<Instruction> fused(const Instruction& product, std::size_t& last) {
        const bool is_convolution = product.is<ConvForward>();
        if (!is_convolution && !product.is<FullyConnected>() && !product.is<Matmul>()) return {};
        const Tensor y = trace_[product.outputs[0]];
        if (!device_of(y).is_cpu() || !is_float(body(y).dtype) || shape_of(y).numel() == 0 ||
            is_steady_[product.outputs[0]])
            return {};

        FusedProduct::Attributes a{};
        a.original = product.primitive;
        a.dtype = body(y).dtype;
        Instruction step{&FusedProduct::primitive(), product.name, product.call, product.inputs, product.outputs};
        step.fused = product.fused;
        while (step.inputs.size() < FusedProduct::Operands) step.inputs.push_back({});
        if (!(is_convolution ? describe_convolution(product, step, a) : describe_product(product, step, a))) return {};
        // A lone column would reach the chain one element at a time. A small product stays in the cache anyway, and
        // its chain starts more quickly as a step of its own.
        const bool is_small = !is_convolution && shape_of(y).numel() * size_of(a.dtype) <= 2 * small_operand_bytes;
        if (a.columns > 1 && !is_small) add_chain(step, a, last);
        if (step.inputs[FusedProduct::Packed].value == no_value && !a.has_chain) return {};
        a.shape = shape_of(trace_[step.outputs[0]]);
        step.set_attributes({&a, sizeof a});
        return step;
    }

    // These two return whether a step can compute `x` at all. They have its weights packed if that pays.

    bool describe_convolution(const Instruction& x, Instruction& step, FusedProduct::Attributes& a) {
        a.convolution = x.attributes_as<ConvAttributes>();
        const ConvGeometry& g = a.convolution.geometry;
        a.rows = g.out_channels;
        a.columns = g.y.output * g.x.output;
        if (!has_products(g)) return false;
        if (!may_pack(x.inputs[1], a.dtype) || !at(x.inputs[1]).contiguous) return true;
        const ElementType type = a.dtype == DType::F32 ? ElementType::of<float>() : ElementType::of<double>();
        if (WinogradConvolution<>::is_faster(g, type.lanes)) {
            const PackFilters::Attributes layout{g.out_channels, g.in_channels};
            if (a.dtype == DType::F32 && WinogradConvolution<>(g, type).gains_from_packing(PackedFilters::strip))
                pack(step, primitive_of<PackFilters, Tensor>(), {&layout, sizeof layout});
        } else if (has_few_pixels(g, product_kernels_for(a.dtype).tiles.tiling)) {
            const Index depth = weight_count(g) / g.out_channels;
            pack_matrix(step, {depth, g.out_channels, 1, depth, g.y.kernel * g.x.kernel});
        }
        return true;
    }

    bool describe_product(const Instruction& x, Instruction& step, FusedProduct::Attributes& a) {
        const Tensor left = trace_[x.inputs[0].value], right = trace_[x.inputs[1].value];
        if (shape_of(right).rank() < 2 || shape_of(left)[-1] == 0) return false;
        if (!is_read_as(left, a.dtype) || !is_read_as(right, a.dtype)) return false;
        MatrixView<const char> b = matrix_of<const char>(right);
        if (x.is<FullyConnected>()) b = b.transposed();
        const Index rows = shape_of(trace_[x.outputs[0]]).numel() / b.columns;
        if (is_tiny_product(rows, b.rows, b.columns, is_steady_[x.inputs[1].value])) return false;
        a.rows = shape_of(left).rank() > 1 ? shape_of(left)[-2] : 1;
        a.columns = b.columns;
        const bool has_plain_rows = is_plain_matrix(left, a.dtype) && body(left).strides[-1] == 1;
        if (may_pack(x.inputs[1], a.dtype) && shape_of(right).rank() == 2 && has_plain_rows &&
            gains_from_packing(rows, b, a.dtype))
            pack_matrix(step, {b.rows, b.columns, b.row_stride, b.column_stride});
        return true;
    }

    /// 16-bit weights are there to save memory, so they stay as they are.
    bool may_pack(const Use& weights, DType dtype) const {
        return has_vectors && is_steady_[weights.value] && at(weights).dtype == dtype;
    }

    /// Whether a product with so many rows gains enough to be worth a second copy of b.
    static bool gains_from_packing(Index rows, const MatrixView<const char>& b, DType dtype) {
        const Tiling& tiling = product_kernels_for(dtype).tiles.tiling;
        const bool is_large = b.rows * b.columns * size_of(dtype) > large_operand_bytes;
        // Few columns are better off as dot products.
        if (tiling.width == 1 || b.columns < 2 * tiling.width || b.rows > most_packed_terms(tiling)) return false;
        // With few rows the product only waits for memory, and with many the usual packing takes next to no time.
        if (is_large) return rows > tiling.rows && rows <= 64 * tiling.width;
        return b.column_stride != 1 && rows > 1 && rows <= 256; // contiguous rows are read where they lie
    }

    /// Gives the step what `packer` makes of its weights. Steps that share weights share that too.
    void pack(Instruction& step, const Primitive& packer, Bytes attributes) {
        const Use weights = step.inputs[FusedProduct::Weights];
        packings_.add(weights.value);
        packings_.add(attributes);
        const std::size_t number = packings_.find_or_keep(packers_.size());
        if (number == packers_.size()) {
            packers_.push_back(new_instruction(trace_, packer, attributes, {weights}));
            packers_.back().call = step.call;
            is_placed_.push_back(false);
        }
        step.inputs[FusedProduct::Packed] = {packers_[number].outputs[0]};
    }

    void pack_matrix(Instruction& step, const PackWeights::Attributes& layout) {
        pack(step, primitive_of<PackWeights, Tensor>(), {&layout, sizeof layout});
        step.inputs[FusedProduct::Weights] = {};
    }

    /// Puts the instruction that makes these packed weights into the trace, unless it is there. This pass adds no other
    /// values, so their numbers follow the old ones in the order of `packers_`.
    void add_packing(const Use& use) {
        if (use.value == no_value) return;
        const std::size_t number = use.value - is_steady_.size();
        if (!std::exchange(is_placed_[number], true)) trace_.instructions.push_back(packers_[number]);
    }

    /// The chain sees the result as a stack of matrices, so it takes only operands that are such a stack too, with any
    /// strides.
    void add_chain(Instruction& step, FusedProduct::Attributes& a, std::size_t& last) {
        const Shape shape = shape_of(trace_[step.outputs[0]]);
        const Shape stack(shape.numel() / (a.rows * a.columns), a.rows, a.columns);
        Strides strides;
        const auto finds_strides = [&](const Tensor& operand) {
            const Body& x = body(operand);
            const Shape full = shape.padded(std::max(shape.rank(), x.shape.rank()));
            return find_strides(body(view(operand, full, broadcast_strides(x.shape, x.strides, full))), stack, strides);
        };
        const std::optional<Epilogue> epilogue = epilogues_.take(step.outputs[0], finds_strides);
        if (!epilogue) return;

        // If the rows of every operand go on from one matrix to the next, a block need not be cut there.
        bool is_one_matrix = true;
        for (std::size_t i = 0; i < epilogue->operands.size(); ++i) {
            finds_strides(trace_[epilogue->operands[i]]);
            if (a.rows == 1) strides = strides.with(1, strides[0]);
            is_one_matrix &= strides[0] == a.rows * strides[1];
            std::copy_n(strides.begin(), 3, a.operand_strides[i]);
            step.inputs.push_back({epilogue->operands[i]});
        }
        if (is_one_matrix) a.rows *= stack[0];
        a.has_chain = true;
        a.chain = epilogue->chain;
        if (step.fused.empty()) step.fused.push_back(step.name);
        for (const char* const name : epilogue->names) step.fused.push_back(name);
        step.outputs[0] = epilogue->result;
        last = epilogue->position;
    }

    Trace& trace_;
    List<bool> is_steady_;
    Epilogues<> epilogues_;
    Memo<> packings_;
    List<Instruction> packers_;
    List<bool> is_placed_; ///< for each of `packers_`
};

NABLA_LAZY void optimize_products(Trace& trace) {
    fold_batch_norms(trace);
    // A microcontroller has no cache to keep a block in, and no memory for a second copy of its weights.
    if constexpr (!is_compact) ProductFuser<>(trace).run();
}

} // namespace nabla::detail
