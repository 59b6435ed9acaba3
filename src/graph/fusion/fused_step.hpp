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
    Index all_strips;  ///< of all lines and planes
    Index strip_work;  ///< for `parallel_ranges`
    Index is_one_tile; ///< which needs no copies, and gives at most one sum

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

    NABLA_INLINE void map() const {
        if (loops_.is_one_tile) return run_only_tile();
        const int first = chain_.inputs;
        const bool streams = has_vectors &&
                             loops_.elements * size_of(chain_.dtypes[first]) * chain_.outputs >= streamed_bytes &&
                             std::find(data_, data_ + first, data_[first]) == data_ + first;
        parallel_ranges(loops_.all_strips, loops_.strip_work,
                        [&](Index begin, Index end) { run_strips(begin, end, streams, nullptr); });
    }

    NABLA_INLINE void sum(const Tensor& y) {
        if (loops_.is_one_tile) run_only_tile();
        else sum_strips(y);
        if (loops_.divisor != 1) map_into<op::Div>(y, y, loops_.divisor);
        if (may_have_overflowed(y, y)) sum_carefully(y);
    }

private:
    /// For small arrays, finding the way through planes and strips would take as long as the arithmetic.
    NABLA_INLINE void run_only_tile() const {
        ChainRunner<> runner(chain_, loops_.tiling);
        for (int i = 0, count = chain_.arrays(); i < count; ++i) runner.slot(i) = first_plane_of(i);
        if (loops_.summed) {
            char* const total = data_[chain_.inputs];
            if (chain_.dtypes[chain_.inputs] == DType::F32) *reinterpret_cast<float*>(total) = 0;
            else *reinterpret_cast<double*>(total) = 0;
            runner.slot(chain_.inputs) = {total, 0, 0};
        }
        runner.compute(loops_.extents[1], loops_.extents[0]);
    }

    /// Strips give partial sums, which the usual kernel then reduces. How they are cut depends only on the shapes.
    NABLA_NOINLINE void sum_strips(const Tensor& y) const {
        const DType dtype = body(y).dtype;
        const Index columns = partial_extent(0), rows = partial_extent(1);
        const bool is_complete = loops_.summed < 4 && columns * rows * planes() == shape_of(y).numel();
        const Tensor partials = is_complete ? Tensor() : uninitialized(shape_with(rows, columns), dtype);
        char* const sums = body(is_complete ? y : partials).data;
        parallel_ranges(loops_.all_strips, loops_.strip_work,
                        [&](Index begin, Index end) { run_strips(begin, end, false, sums); });
        if (!is_complete) reduce_into<SumReducer>(y, partials, reduction_of(partials), dtype);
    }

    /// An overflow is rare, so the terms are computed again, and this time kept.
    NABLA_COLD void sum_carefully(const Tensor& y) {
        const Tensor terms = uninitialized(shape_with(loops_.extents[1], loops_.extents[0]), body(y).dtype);
        data_[chain_.inputs] = body(terms).data;
        Chain storing = chain_;
        if (loops_.folds) storing.steps[storing.step_count - 2].code = ChainStep::Code::Store;
        ChainRunner<> runner(storing, loops_.tiling);
        for (Index plane = 0; plane < planes(); ++plane) {
            Tile arrays[Chain::max_arrays];
            find_plane(plane, arrays);
            runner.run(arrays, loops_.extents[1], loops_.extents[0]);
        }
        recompute(y, terms, reduction_of(terms), ScaledSum{static_cast<double>(loops_.divisor)});
    }

    /// For a tensor whose axes are the loops.
    Reduction reduction_of(const Tensor& x) const {
        return Reduction(shape_of(x), {static_cast<unsigned>(loops_.summed), ReducedAxes::Form::Kept});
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

    Tile first_plane_of(int array) const {
        return {data_[array], loops_.strides_of(array)[1], loops_.strides_of(array)[0]};
    }

    void find_plane(Index plane, Tile* arrays) const {
        for (int i = 0; i < chain_.arrays(); ++i) arrays[i] = first_plane_of(i);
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
        // A step of Code::Total leaves one element of each row, and joined rows count as one.
        const Index folded = tiling.joins && loops_.sums_over(1) ? 1 : height;
        if (loops_.folds) split.length = loops_.sums_over(1) ? folded : 1;
        char* const place = split.length == 1 ? sums : totals;
        if (loops_.folds) std::memset(place, 0, to_size(folded * size_of(dtype)));
        const Tile after = loops_.folds ? Tile{place, folded > 1 ? 1 : 0, 0} : Tile{place, width, 1};
        Tile before{zero_, 0, 0};
        for (Index row = 0; row < strip.rows; row += tiling.rows)
            for (Index column = 0; column < strip.columns; column += tiling.columns) {
                const Index rows = std::min(tiling.rows, strip.rows - row);
                const Index columns = std::min(tiling.columns, strip.columns - column);
                runner.load_tile(arrays, strip.row + row, strip.column + column, rows, columns);
                runner.slot(chain_.inputs - 1) = before;
                runner.slot(chain_.inputs) = before = after;
                runner.compute(rows, columns);
            }
        if (place == sums) return;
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
