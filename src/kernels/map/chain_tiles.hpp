// Runs a chain on rectangles of arrays with any strides, a tile at a time. All that it needs besides is on the stack,
// so any thread may call it, and it neither allocates nor fails.
#pragma once

#include "accumulator.hpp"
#include "copy.hpp"

namespace nabla::detail {

/// The largest tile. If it has several rows, they are whole.
struct ChainTiling {
    Index rows, columns;
    Index buffer_bytes; ///< of each temporary, and of each array that the steps cannot take where it lies
    Index buffered;     ///< a bit for each such array
    Index joins;        ///< the rows follow each other without gaps in all slots, so the steps take them as one
};

namespace NABLA_ISA {

/// All buffers together. They leave some of the first-level cache to the arrays.
inline constexpr Index chain_buffer_bytes = is_compact ? 1024 : 24576;

/// Whether the steps can take a tile of this array as it is: as one run of elements, or as one element.
inline bool lies_ready(const Tile& x, Index columns, bool joins) {
    return (x.column_stride == 0 || x.column_stride == 1) && (!joins || x.row_stride == x.column_stride * columns);
}

/// For the arrays of a chain, of which only the strides are looked at. No tile has more than `most` elements.
NABLA_LAZY NABLA_NOINLINE ChainTiling tiling_for(const Chain& chain, const Tile* arrays, Index rows, Index columns,
                                                 Index most = work_per_task) {
    const bool takes_rows = chain.stays_in_registers();
    Index longest_joined = most, copies = 0;
    for (int i = 0; i < chain.arrays(); ++i) {
        if (lies_ready(arrays[i], columns, true)) continue;
        // Starting a short row costs more than copying a few arrays so that rows can be joined. A row that is repeated
        // is copied only once.
        copies += arrays[i].row_stride != 0 || rows < 16 ? 1 : 0;
        longest_joined = 256 * (chain.passes + 1) / std::max<Index>(copies, 1);
    }
    if (takes_rows && copies > 0) {
        // The accumulator starts a row quickly, so here a row only has to fill most of it, or else whole quarters.
        const Index size = accumulator_size(chain.steps[0].dtype);
        longest_joined = (columns & (size / 4 - 1)) == 0 && columns >= 32 ? 0 : 3 * size / 4 / copies;
    }
    for (bool joins = rows > 1 && columns <= longest_joined;; joins = false) {
        Index buffers = chain.temporaries, buffered = 0;
        for (int i = 0; i < chain.arrays(); ++i)
            if (!lies_ready(arrays[i], columns, joins)) ++buffers, buffered |= Index{1} << i;
        // Arrays too should still be in the cache when the next step comes.
        const Index shares = std::max(buffers, std::min<Index>(buffers + chain.arrays(), 6));
        const Index bytes = chain_buffer_bytes / shares & -(is_compact ? 8 : 64);
        Index size = bytes / chain.element_size;
        if (size >= 256) size &= -256; // whole accumulators
        if ((buffers == 0 && chain.passes == 1) || size > most) size = most;
        if (joins && size < 2 * columns) continue;
        if (!joins && (!takes_rows || size < 2 * columns)) return {1, std::min(size, columns), bytes, buffered, false};
        // As far as that is possible, a tile fills its last accumulator, and the next one is aligned.
        const Index fitting = size / columns;
        Index multiple = 1;
        while (multiple * columns % 256 != 0 && 2 * multiple <= fitting) multiple *= 2;
        return {fitting >= rows ? rows : fitting & -multiple, columns, bytes, buffered, joins};
    }
}

/// Joins rows that are contiguous or repeat one element. It stores whole vectors, whose excess the next row overwrites.
struct JoinRows {
    template <class V>
    NABLA_INLINE static void run(char* buffer, const Tile* source, Index rows, Index columns) {
        using T = typename V::Element;
        const Index row_stride = source->row_stride, last = (columns - 1) & -V::width;
        T* to = reinterpret_cast<T*>(buffer);
        const T* const first = source->row<T>(0);
        if (source->column_stride != 0) {
            for (Index row = 0; row < rows; ++row, to += columns) {
                const T* const from = first + row * row_stride;
                for (Index i = 0; i < last; i += V::width) V::load(from + i).store(to + i);
                V::load(from + last, columns - last).store(to + last);
            }
        } else if (last == 0) {
            for (Index row = 0; row < rows; ++row, to += columns) V(first[row * row_stride]).store(to);
        } else {
            for (Index row = 0; row < rows; ++row, to += columns) {
                const V element = first[row * row_stride];
                element.store(to);
                for (Index i = V::width - lane_of<V>(to); i < columns; i += V::width) element.store(to + i);
            }
        }
    }
};

template <class = void>
class ChainRunner : Pinned {
public:
    /// With `streams`, the outputs pass by the caches where they can.
    NABLA_NOINLINE ChainRunner(const Chain& chain, const ChainTiling& tiling, bool streams = false)
        : chain_(chain), tiling_(tiling), streams_(streams) {
        static constexpr double unused = 0;
        slots_[Chain::no_slot] = {reinterpret_cast<char*>(const_cast<double*>(&unused)), 0, 0};
        for (int i = 0; i < chain.numbers; ++i)
            slots_[Chain::first_number + i] = {const_cast<char*>(chain.number_bytes[i]), 0, 0};
        char* next = buffers_;
        for (int i = 0; i < chain.temporaries; ++i, next += tiling.buffer_bytes + padding)
            slots_[Chain::first_temporary + i] = {next, tiling.columns, 1};
        for (int i = 0; tiling.buffered >> i != 0; ++i) {
            if (!is_buffered(i)) continue;
            slots_[i] = {std::exchange(next, next + tiling.buffer_bytes + padding), tiling.columns, 1};
            held_[i] = {nullptr, 0};
        }
    }

    ~ChainRunner() {
        if (streams_ && has_accumulator(DType::F32)) call_on_lanes<FinishStreams, void>(DType::F32);
    }

    /// `arrays` has the inputs and then the outputs, with the strides that the tiling was made for. The elements of an
    /// output's rows are adjacent. The first output may be an input.
    NABLA_NOINLINE void run(const Tile* arrays, Index rows, Index columns) {
        for (Index row = 0; row < rows; row += tiling_.rows)
            for (Index column = 0; column < columns; column += tiling_.columns)
                run_tile(arrays, row, column, std::min(tiling_.rows, rows - row),
                         std::min(tiling_.columns, columns - column));
    }

    /// One tile, whose corner is at `row` and `column`.
    NABLA_NOINLINE void run_tile(const Tile* arrays, Index row, Index column, Index rows, Index columns) {
        load_tile(arrays, row, column, rows, columns);
        compute(rows, columns);
        for (int i = chain_.inputs; tiling_.buffered >> i != 0; ++i)
            if (is_buffered(i)) scatter(i, arrays[i].starting_at(row, column, chain_.dtypes[i]), rows, columns);
    }

    /// The two halves of that where no output is buffered. In between, a slot may be pointed elsewhere.
    NABLA_INLINE void load_tile(const Tile* arrays, Index row, Index column, Index rows, Index columns) {
        for (int i = 0, count = chain_.arrays(); i < count; ++i) {
            const Tile& x = arrays[i];
            char* const corner = x.data + (row * x.row_stride + column * x.column_stride) * size_of(chain_.dtypes[i]);
            if (!is_buffered(i)) slots_[i] = {corner, x.row_stride, x.column_stride};
            else if (i < chain_.inputs) gather(i, {corner, x.row_stride, x.column_stride}, rows, columns);
        }
    }

    NABLA_INLINE void compute(Index rows, Index columns) const {
        for (const ChainStep *step = chain_.steps, *end = step + chain_.step_count; step != end; ++step) {
            if (step->code < ChainStep::Code::Call)
                step = call_on_lanes<AccumulatorLoop, const ChainStep*>(step->dtype, step, slots_, rows, columns,
                                                                        streams_);
            else call(*step, rows * columns);
        }
    }

    Tile& slot(int array) { return slots_[array]; }

private:
    static constexpr Index padding = has_vectors ? 64 : 0; ///< behind each buffer, for JoinRows

    bool is_buffered(int array) const { return (tiling_.buffered >> array & 1) != 0; }

    NABLA_NOINLINE void gather(int input, const Tile& from, Index rows, Index columns) {
        // A broadcast input often brings the same tile again.
        if (held_[input].source == from.data && held_[input].count >= rows * columns) return;
        held_[input] = {from.data, rows * columns};
        const DType dtype = chain_.dtypes[input];
        if (has_accumulator(dtype) && (from.column_stride == 0 || from.column_stride == 1))
            call_on_lanes<JoinRows, void>(dtype, slots_[input].data, &from, rows, columns);
        else tile_reader(dtype, dtype)({slots_[input].data, columns, 1}, from, rows, columns);
    }

    NABLA_NOINLINE void scatter(int output, const Tile& to, Index rows, Index columns) const {
        const DType dtype = chain_.dtypes[output];
        const Tile from{slots_[output].data, columns, 1};
        if constexpr (has_vectors) vector_copy<ShortRowsKernel>(dtype)(to, from, rows, columns);
        else tile_reader(dtype, dtype)(to, from, rows, columns);
    }

    NABLA_NOINLINE void call(const ChainStep& step, Index count) const {
        MapRun run{slots_[step.output].data, {}, {}, count};
        Index varies = 0;
        for (int i = 0; i < max_arity; ++i) {
            run.inputs[i] = slots_[step.inputs[i]].data;
            varies |= run.masks[i] = -slots_[step.inputs[i]].column_stride;
        }
        // If all operands repeat one element, so does the result.
        alignas(8) char element[8];
        if (!varies) run.output = element, run.count = 1;
        if (step.code == ChainStep::Code::Call) step.kernel(run);
        else
            tile_reader(step.result, step.dtype)({static_cast<char*>(run.output), 0, 1},
                                                 {slots_[step.inputs[0]].data, 0, 1}, 1, run.count);
        if (!varies) plain_copy(size_of(step.result))({slots_[step.output].data, 0, 1}, {element, 0, 0}, 1, count);
    }

    struct Held {
        const char* source;
        Index count;
    };

    alignas(alignment) char buffers_[chain_buffer_bytes + padding * (Chain::max_arrays + Chain::max_temporaries)];
    const Chain& chain_;
    ChainTiling tiling_;
    bool streams_;
    Tile slots_[Chain::no_slot + 1]; ///< their column strides are 0 or 1
    Held held_[Chain::max_arrays];
};

/// Replaces a rectangle of `output`, which a product has just written, by what the chain makes of it. The chain has one
/// output, and its first input stands for the old values. `operands` has its other inputs, from the rectangle's corner
/// on, with strides such as these:
///
///     whole {data, n, 1}     one for each row {data, 1, 0}     for each column {data, 0, 1}     single {data, 0, 0}
///
/// A call costs as much as a thousand elements or so. It is best given all that is in the second-level cache, in long
/// rows.
NABLA_LAZY NABLA_NOINLINE void run_chain_in_place(const Chain& chain, void* output, Index row_stride,
                                                  const Tile* operands, Index rows, Index columns) {
    if (rows == 0 || columns == 0) return;
    Tile arrays[Chain::max_arrays];
    arrays[0] = arrays[chain.inputs] = {static_cast<char*>(output), row_stride, 1};
    std::copy_n(operands, chain.inputs - 1, arrays + 1);
    ChainRunner<>(chain, tiling_for(chain, arrays, rows, columns)).run(arrays, rows, columns);
}

} // namespace NABLA_ISA
} // namespace nabla::detail
