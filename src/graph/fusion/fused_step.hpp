// The instruction that stands for a chain, and maybe for a sum or mean of its results.
#pragma once

#include "../../kernels/map/chain_tiles.hpp"
#include "../../ops/sums.hpp"

namespace nabla::detail {

/// The instruction's attributes. They are followed by the strides of each array of the chain, along each of the loops.
struct FusedLoops {
    Chain chain;
    ChainTiling tiling;

    /// As in Grid, the innermost comes first. It runs along the columns, the next along the rows, and the others over
    /// planes.
    Index rank;
    Index extents[max_rank];
    Index elements;

    /// A plane's tiles are taken in lines, which run down or across, and a line is cut into strips. A strip is the
    /// least that a thread gets. In a sum, its tiles are added up before anything is reduced.
    Index goes_down, lines, line_length, strips, strip_length;
    Index all_strips; ///< of all lines and planes
    Index strip_work; ///< for `parallel_ranges`

    Index summed;  ///< a bit for each loop that is summed over
    Index folds;   ///< the chain ends in a step of Code::Total
    Index divisor; ///< of the sums

    Index* strides_of(int array) { return reinterpret_cast<Index*>(this + 1) + array * rank; }
    const Index* strides_of(int array) const { return reinterpret_cast<const Index*>(this + 1) + array * rank; }
    bool sums_over(Index loop) const { return (summed >> loop & 1) != 0; }
};

/// The running totals of a strip.
inline constexpr Index total_bytes = 8192;

/// One evaluation. In a sum, the chain's last input is the total so far, and its first output the new total.
template <class = void>
class FusedRun {
public:
    explicit FusedRun(const Application& a)
        : loops_(*static_cast<const FusedLoops*>(a.attributes.data)), chain_(loops_.chain) {
        for (int i = 0; i < a.inputs.count; ++i) data_[i] = body(a.inputs[i]).data;
        if (loops_.summed) data_[chain_.inputs - 1] = zero_;
        for (int i = 0; i < chain_.outputs; ++i) data_[chain_.inputs + i] = body(a.outputs[i]).data;
    }

    void map() const {
        const int first = chain_.inputs;
        const bool streams = has_vectors &&
                             loops_.elements * size_of(chain_.dtypes[first]) * chain_.outputs >= streamed_bytes &&
                             std::find(data_, data_ + first, data_[first]) == data_ + first;
        const auto run = [&](Index begin, Index end) { run_strips(begin, end, streams, nullptr); };
        if (loops_.all_strips == 1) run(0, 1);
        else parallel_ranges(loops_.all_strips, loops_.strip_work, run);
    }

    /// Strips give partial sums, which the usual kernel then reduces. How they are cut depends only on the shapes.
    void sum(const Tensor& y) {
        const DType dtype = body(y).dtype;
        const Index columns = partial_extent(0), rows = partial_extent(1);
        const bool is_complete = loops_.summed < 4 && columns * rows * planes() == shape_of(y).numel();
        const Tensor partials = is_complete ? Tensor() : uninitialized(shape_with(rows, columns), dtype);
        char* const sums = body(is_complete ? y : partials).data;
        parallel_ranges(loops_.all_strips, loops_.strip_work,
                        [&](Index begin, Index end) { run_strips(begin, end, false, sums); });
        const ReducedAxes axes{static_cast<unsigned>(loops_.summed), ReducedAxes::Form::Kept};
        if (!is_complete) reduce_into<SumReducer>(y, partials, Reduction(shape_of(partials), axes), dtype);
        if (loops_.divisor != 1) map_into<op::Div>(y, y, loops_.divisor);
        if (!may_have_overflowed(y, y)) return;

        // That is rare, so the terms are computed again, and this time kept.
        const Tensor terms = uninitialized(shape_with(loops_.extents[1], loops_.extents[0]), dtype);
        data_[chain_.inputs] = body(terms).data;
        store_terms();
        recompute(y, terms, Reduction(shape_of(terms), axes), ScaledSum{static_cast<double>(loops_.divisor)});
    }

private:
    NABLA_COLD void store_terms() const {
        Chain storing = chain_;
        if (loops_.folds) storing.steps[storing.step_count - 2].code = ChainStep::Code::Store;
        ChainRunner<> runner(storing, loops_.tiling);
        for (Index plane = 0; plane < planes(); ++plane) {
            Tile arrays[Chain::max_arrays];
            find_plane(plane, arrays);
            runner.run(arrays, loops_.extents[1], loops_.extents[0]);
        }
    }

    Index planes() const {
        Index count = 1;
        for (Index loop = 2; loop < loops_.rank; ++loop) count *= loops_.extents[loop];
        return count;
    }

    NABLA_NOINLINE Shape shape_with(Index rows, Index columns) const {
        Dims extents;
        for (Index loop = loops_.rank - 1; loop >= 0; --loop)
            extents.push_back(loop == 0 ? columns : loop == 1 ? rows : loops_.extents[loop]);
        return extents;
    }

    /// How many partial sums a plane has along its columns (0) or rows (1).
    Index partial_extent(Index loop) const {
        if (!loops_.sums_over(loop)) return loops_.extents[loop];
        return loop == loops_.goes_down ? loops_.strips : loops_.lines;
    }

    void find_plane(Index plane, Tile* arrays) const {
        for (int i = 0; i < chain_.arrays(); ++i)
            arrays[i] = {data_[i], loops_.strides_of(i)[1], loops_.strides_of(i)[0]};
        for (Index loop = 2; plane > 0; plane /= loops_.extents[loop++]) {
            const Index position = plane % loops_.extents[loop];
            for (int i = 0; i < chain_.arrays(); ++i)
                arrays[i].data += position * loops_.strides_of(i)[loop] * size_of(chain_.dtypes[i]);
        }
    }

    /// With `sums`, the first output goes there in part sums.
    NABLA_NOINLINE void run_strips(Index begin, Index end, bool streams, char* sums) const {
        const ChainTiling& tiling = loops_.tiling;
        ChainRunner<> runner(chain_, tiling, streams);
        Tile arrays[Chain::max_arrays];
        Index strip = 0, line = 0, plane = 0;
        if (begin > 0)
            strip = begin % loops_.strips, line = begin / loops_.strips % loops_.lines,
            plane = begin / loops_.strips / loops_.lines;
        find_plane(plane, arrays);
        for (;;) {
            const Index first = strip * loops_.strip_length;
            const Index row = (loops_.goes_down ? first : line) * tiling.rows;
            const Index column = (loops_.goes_down ? line : first) * tiling.columns;
            const Index rows =
                std::min(tiling.rows * (loops_.goes_down ? loops_.strip_length : 1), loops_.extents[1] - row);
            const Index columns =
                std::min(tiling.columns * (loops_.goes_down ? 1 : loops_.strip_length), loops_.extents[0] - column);
            if (!sums) {
                runner.run_tile(arrays, row, column, rows, columns);
            } else if constexpr (!is_compact) {
                const Index place = (plane * partial_extent(1) + (loops_.goes_down ? strip : row)) * partial_extent(0) +
                                    (!loops_.sums_over(0) ? column
                                     : loops_.goes_down   ? 0
                                                          : strip);
                sum_strip(runner, arrays, {row, column, rows, columns},
                          sums + place * size_of(chain_.dtypes[chain_.inputs]));
            }
            if (++begin == end) return;
            if (++strip < loops_.strips) continue;
            strip = 0;
            if (++line < loops_.lines) continue;
            line = 0;
            find_plane(++plane, arrays);
        }
    }

    struct Rectangle {
        Index row, column, rows, columns;
    };

    /// The first tile is the largest, so each of the others is added to the start of the totals.
    NABLA_NOINLINE void sum_strip(ChainRunner<>& runner, const Tile* arrays, const Rectangle& strip, char* sums) const {
        const ChainTiling& tiling = loops_.tiling;
        alignas(alignment) char totals[total_bytes];
        const DType dtype = chain_.dtypes[chain_.inputs];
        const Index height = std::min(tiling.rows, strip.rows), width = std::min(tiling.columns, strip.columns);
        AxisSplit split = !loops_.sums_over(0)   ? AxisSplit{1, height, width}
                          : !loops_.sums_over(1) ? AxisSplit{height, width, 1}
                                                 : AxisSplit{1, height * width, 1};
        if (loops_.folds) {
            split.length = call_on_lanes<CountTotals, Index>(dtype, split.length);
            std::memset(totals, 0, to_size(split.length * size_of(dtype)));
        }
        ChainSlot total{zero_, 0};
        for (Index row = 0; row < strip.rows; row += tiling.rows)
            for (Index column = 0; column < strip.columns; column += tiling.columns) {
                const Index rows = std::min(tiling.rows, strip.rows - row);
                const Index columns = std::min(tiling.columns, strip.columns - column);
                runner.load_tile(arrays, strip.row + row, strip.column + column, rows, columns);
                runner.slot(chain_.inputs - 1) = total;
                runner.slot(chain_.inputs) = total = {totals, -1};
                runner.compute(rows * columns);
            }
        const ReduceTaskKernel reduce =
            dtype == DType::F32 ? reduce_tasks<SumReducer, float> : reduce_tasks<SumReducer, double>;
        reduce({totals, nullptr, sums, split, split.length, 1},
               {0, split.outer * divide_up(split.inner, ReducePass::strip)});
    }

    const FusedLoops& loops_;
    const Chain& chain_;
    char* data_[Chain::max_arrays];
    alignas(8) mutable char zero_[8] = {};
};

template <bool Sums>
void eval_fused(const Application& a) {
    if constexpr (Sums && !is_compact) FusedRun<>(a).sum(a.outputs[0]);
    else FusedRun<>(a).map();
}

/// It has no `infer`, since its outputs are values that the trace already has.
template <bool Sums>
constexpr Primitive make_fused_primitive() {
    Primitive primitive{"fused", nullptr, eval_fused<Sums>};
    primitive.id = id_of_name(Sums ? "FusedSum" : "FusedMap");
    // The first output is written last. A sum may have to read its inputs again.
    primitive.reusable_inputs = Sums ? 0 : 0xff;
    return primitive;
}

template <bool Sums>
const Primitive& fused_primitive() {
    static constexpr Primitive primitive = make_fused_primitive<Sums>();
    return primitive;
}

} // namespace nabla::detail
