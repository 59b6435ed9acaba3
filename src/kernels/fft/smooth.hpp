// The complex transform of a smooth length: one that has only small prime factors.
#pragma once

#include "../../core/parallel.hpp"
#include "bundles.hpp"
#include "stages.hpp"

namespace nabla::detail::NABLA_ISA::fourier {

/// A stage takes time in proportion to its radix. Beyond this prime, Bluestein's method is faster (fft.hpp).
inline constexpr int max_radix = 127;

/// The radix of the first stage for a length above 1, or 0 if all its prime factors are too large.
inline Index first_radix(Index length) {
    if (length % 4 == 0) return length % 8 != 0 || length % 32 == 16 ? 4 : 8; // 4 by 4 is better than 8 by 2
    if (length % 5 == 0) return 5; // before 3, so that the blocks fit the first cache sooner
    for (Index radix = 3; radix <= max_radix && radix <= length; radix += 2)
        if (length % radix == 0) return radix;
    return length % 2 == 0 ? 2 : 0;
}

inline bool is_smooth(Index length) {
    for (Index radix = 0; length > 1 && (radix = first_radix(length)) > 0;) length /= radix;
    return length == 1;
}

/// Transforms bundles of one length.
template <class T>
class BundlePlan {
public:
    BundlePlan() = default;

    /// The count of `roots` is a multiple of the length.
    NABLA_NOINLINE BundlePlan(Index length, bool is_inverse, const Roots<>& roots, Index width)
        : length_(length), point_(2 * width), roots_(length), order_(length + width), stages_(most_stages) {
        for (Index k = 0, step = roots.count() / length; 2 * k <= length; ++k) {
            roots_[k] = rounded<T>(roots[k * step]);
            if (k > 0) roots_[length - k] = roots_[k].conjugate();
        }
        // Each stage sorts the results by one more digit of their number, from the lowest on.
        Index* const order = order_.data();
        order[0] = 0;
        for (Index blocks = 1, span = length; span > 1;) {
            const Index radix = first_radix(span);
            span /= radix;
            stages_[stage_count_++] = {radix, blocks, span};
            for (Index k = blocks; k < blocks * radix; ++k) order[k] = order[k - blocks] + span * 2 * width;
            blocks *= radix;
            spare_points_ = std::max(spare_points_, radix);
        }
        // Result k of the inverse transform is result -k of the forward one, so the two differ only in their order.
        for (Index k = 1; is_inverse && 2 * k < length; ++k) std::swap(order[k], order[length - k]);
        for (Index k = length; k < length + width; ++k) order[k] = k * point_;
    }

    Index length() const { return length_; }
    /// The numbers in a bundle, with the spare points at its end.
    Index size() const { return (length_ + spare_points_ + point_ / 2) * point_; }
    /// Where the results end up. The spare points follow them.
    const Index* order() const { return order_.data(); }

    void run(T* bundle) const { run_block(0, bundle, length_ * point_, bundle + length_ * point_); }

    /// For real signals of an odd length, whose results k and -k are conjugates. This computes only the one that stands
    /// first, and so skips the upper half of the blocks that a stage leaves. Its first block is a real signal again.
    void run_real(T* bundle) const {
        T* const spare = bundle + length_ * point_;
        for (int i = 0; i < stage_count_; ++i) {
            const Index radix = stages_[i].radix, part = stages_[i].span * point_;
            widest_call<RunStage, T>(&stages_[i], roots_.data(), bundle, bundle + radix * part, spare);
            for (Index block = 1; 2 * block < radix; ++block) run_block(i + 1, bundle + block * part, part, spare);
        }
    }

private:
    static constexpr Index most_stages = 28; ///< of any length that fits in memory
    static constexpr Index first_cache_bytes = 32768;

    /// Large blocks are finished one at a time, so that each comes into the first cache only once.
    NABLA_NOINLINE void run_block(int first, T* block, Index size, T* spare) const {
        for (int i = first; i < stage_count_; ++i) {
            widest_call<RunStage, T>(&stages_[i], roots_.data(), block, block + size, spare);
            if (size * Index{sizeof(T)} <= first_cache_bytes) continue;
            const Index part = stages_[i].span * point_;
            for (Index at = 0; at < size; at += part) run_block(i + 1, block + at, part, spare);
            return;
        }
    }

    Index length_ = 0, spare_points_ = 0;
    Index point_ = 0; ///< the numbers that one point takes
    Workspace<Complex<T>> roots_;
    Workspace<Index> order_;
    Workspace<Stage> stages_;
    int stage_count_ = 0;
};

/// Transforms a single signal, which would leave all lanes of a bundle empty but one. It is folded into a matrix. Then
/// the steps are to transform its columns, multiply by twiddle factors, and transform its rows: many short signals,
/// which fill the lanes and stay in the cache. See Bailey, "FFTs in External or Hierarchical Memory" (1990).
template <class T>
class FoldedPlan {
public:
    /// The tasks into which a team cuts each half of the work.
    static constexpr Index shares = 16;

    /// A height near the square root of the length that leaves few lanes empty.
    static Index height_for(Index length, Index width) {
        const auto lanes = [&](Index height) {
            return height * round_up(length / height, width) + length / height * round_up(height, width);
        };
        Index best = static_cast<Index>(std::sqrt(static_cast<double>(length)));
        while (length % best != 0) --best;
        for (Index height = best, least = best / 4; height > least; --height)
            if (length % height == 0 && lanes(height) < lanes(best)) best = height;
        return best;
    }

    FoldedPlan() = default;

    /// The twiddle factor of row r and column c is root r c. It is kept as two: one for the row's lane, and one for the
    /// first row of its bundle. That spares a table as large as the signal.
    NABLA_NOINLINE FoldedPlan(Index length, bool is_inverse, double scale, const Roots<>& roots, Index width)
        : width_(width), columns_(height_for(length, width), is_inverse, roots, width),
          rows_(length / columns_.length(), is_inverse, roots, width), lane_factors_(2 * width * rows_.length()),
          bundle_factors_(divide_up(columns_.length(), width) * rows_.length()) {
        const Index height = columns_.length(), breadth = rows_.length(), step = roots.count() / length;
        const auto root = [&](Index k) { return is_inverse ? roots[k * step].conjugate() : roots[k * step]; };
        for (Index column = 0; column < breadth; ++column) {
            for (Index lane = 0; lane < width; ++lane) {
                const Complex<T> factor = rounded<T>(root(lane < height ? lane * column : 0));
                lane_factors_[2 * column * width + lane] = factor.re;
                lane_factors_[(2 * column + 1) * width + lane] = factor.im;
            }
            for (Index bundle = 0; bundle * width < height; ++bundle)
                bundle_factors_[bundle * breadth + column] = rounded<T>(root(bundle * width * column) * scale);
        }
    }

    /// The matrix, and a bundle for each of the team.
    Index scratch_size(int workers) const { return matrix_size() + workers * bundle_size(); }

    /// Both hold pairs, and may be the same. The first half of the work writes its matrix transposed, so the second
    /// reads the rows as columns. Its results are in order if it writes them as columns too.
    NABLA_NOINLINE void run(const T* from, T* to, T* scratch, const Team& team) const {
        const Index height = columns_.length(), breadth = rows_.length();
        T* const matrix = scratch;
        for_bundles(breadth, scratch, team, [&](Index first, Index count, T* bundle) {
            const Columns<const T> in{from + 2 * first, count, height, 2 * breadth};
            const Rows<T> out{matrix + 2 * first * height, count, 2 * height, false};
            widest_call<LoadColumns, T>(&in, Twiddles<T>{}, bundle);
            columns_.run(bundle);
            widest_call<StoreRows, T>(bundle, columns_.order(), T{1}, &out);
        });
        for_bundles(height, scratch, team, [&](Index first, Index count, T* bundle) {
            const Columns<const T> in{matrix + 2 * first, count, breadth, 2 * height};
            const Columns<T> out{to + 2 * first, count, breadth, 2 * height};
            const Twiddles<T> twiddles{lane_factors_.data(), &bundle_factors_[first / width_ * breadth]};
            widest_call<LoadColumns, T>(&in, twiddles, bundle);
            rows_.run(bundle);
            widest_call<StoreColumns, T>(bundle, rows_.order(), &out);
        });
    }

private:
    Index matrix_size() const { return round_up(2 * columns_.length() * rows_.length(), 16); }
    Index bundle_size() const { return std::max(columns_.size(), rows_.size()); }

    void for_bundles(Index total, T* scratch, const Team& team, Callback<Index, Index, T*> function) const {
        const Index share = team.size() == 1 ? total : round_up(divide_up(total, shares), width_);
        team.run([&](Index task, int worker) {
            for (Index first = task * share, last = std::min(total, first + share); first < last; first += width_)
                function(first, std::min(last - first, width_), scratch + scratch_size(worker));
        });
    }

    Index width_ = 0;
    BundlePlan<T> columns_, rows_;
    Workspace<T> lane_factors_;
    Workspace<Complex<T>> bundle_factors_;
};

} // namespace nabla::detail::NABLA_ISA::fourier
