// The discrete Fourier transform of any length n, in O(n log n): result k is the sum of x[j] exp(-2 pi i j k / n), and
// the inverse has the opposite sign. Every kind comes down to the complex transform of a smooth length (smooth.hpp).
#pragma once

#include "problem.hpp"
#include "smooth.hpp"

namespace nabla::detail::NABLA_ISA::fourier {

enum class Method : std::uint8_t {
    Direct,    ///< complex, and smooth
    Halved,    ///< real, smooth and even: every two samples count as one complex point
    Mirrored,  ///< real, smooth and odd: half of the bins are computed, and the others are their mirror images
    Bluestein, ///< any other length
};

/// The least length from `least` on that has no prime factor above 7, and enough of 2 for the fastest radices.
inline Index convenient_length(Index least) {
    const Index unit = least > 1024 ? 64 : 8;
    Index best = 2 * least + unit;
    for (Index sevens = unit; sevens < best; sevens *= 7)
        for (Index fives = sevens; fives < best; fives *= 5)
            for (Index threes = fives; threes < best; threes *= 3) {
                Index length = threes;
                while (length < least) length *= 2;
                best = std::min(best, length);
            }
    return best;
}

struct GetWidth {
    template <class V>
    NABLA_INLINE static Index run() {
        return V::width;
    }
};

/// Takes signals through their method a bundle at a time. If they are too few to fill the lanes, or too long for a
/// bundle to stay in the cache, they go singly: a bundle of one lane is just a signal, and a FoldedPlan transforms it.
template <class T>
class Transform {
public:
    /// There are `count` signals, and their results are multiplied by `scale`.
    Transform(const FourierProblem& problem, Index count, double scale)
        : problem_(problem), count_(count), scale_(scale), method_(method_for(problem)),
          roots_(method_ == Method::Bluestein ? convenient_length(problem.inputs() + problem.outputs() - 1)
                                              : problem.n),
          length_(roots_.count() / (method_ == Method::Halved ? 2 : 1)), lanes_(widest_call<GetWidth, T>()) {
        // Bluestein's method transforms twice, so its weights take the scale. An inverse blend gives half of its due.
        if (method_ == Method::Bluestein) scale = 1;
        else if (method_ == Method::Halved && problem.is_inverse) scale *= 2;
        const bool is_inverse = problem.is_inverse && method_ != Method::Mirrored; // see run_mirrored
        const bool are_few = 3 * count <= lanes_ && length_ >= 8 * lanes_;
        if constexpr (has_vectors)
            if (lanes_ > 1 && (are_few || 2 * length_ * lanes_ * Index{sizeof(T)} > most_bundle_bytes)) {
                folded_ = FoldedPlan<T>(length_, is_inverse, scale, roots_, lanes_);
                is_folded_ = true;
                lanes_ = 1;
                bundle_size_ = round_up(2 * length_ + 2, 16);
                return;
            }
        bundled_ = BundlePlan<T>(length_, is_inverse, roots_, lanes_);
        bundle_size_ = bundled_.size();
        store_scale_ = static_cast<T>(scale);
    }

    /// The signals are contiguous.
    void run(const T* from, T* to) {
        // Threads take bundles of their own, unless there are so few signals that they must share each.
        const bool is_shared = is_folded() && count_ < 4 && length_ >= work_per_task;
        const Index chunk = is_shared ? count_ : lanes_ * divide_up(1024, lanes_ * length_);
        const Team team(divide_up(count_, chunk), 8 * chunk * length_);
        const Team crew(is_shared ? FoldedPlan<T>::shares : 1, length_);
        const Index size = bundles_size() + (is_folded() ? folded_.scratch_size(crew.size()) : 0);
        const Workspace<T> scratch(team.size() * size);
        if (method_ == Method::Halved) prepare_halving();
        else if (method_ == Method::Bluestein) prepare_bluestein(scratch.data(), crew);
        team.run([&](Index task, int worker) {
            for (Index first = task * chunk, last = std::min(count_, first + chunk); first < last; first += lanes_)
                run_bundle(from + first * problem_.input_size(), to + first * problem_.output_size(),
                           std::min(last - first, lanes_), scratch.data() + worker * size, crew);
        });
    }

private:
    static constexpr Index most_bundle_bytes = 1 << 20;

    static Method method_for(const FourierProblem& problem) {
        if (!is_smooth(problem.n)) return Method::Bluestein;
        return !problem.is_real ? Method::Direct : problem.n % 2 == 0 ? Method::Halved : Method::Mirrored;
    }

    /// With the even samples as real parts and the odd ones as imaginary parts, bin k of the signal is a blend of
    /// points k and n/2 - k of the transform, and the other way round. See Cooley, Lewis and Welch, "The Fast Fourier
    /// Transform Algorithm: Programming Considerations in the Calculation of Sine, Cosine and Laplace Transforms"
    /// (1970).
    void prepare_halving() {
        middle_ = Weights(length_ / 2 + 1);
        for (Index k = 0; 2 * k <= length_; ++k) {
            const Complex<double> weight = Complex<double>{1, 0}.minus_i(roots_[k]) * 0.5;
            middle_[k] = rounded<T>(problem_.is_inverse ? weight.conjugate() : weight);
        }
    }

    /// A bin and its mirror image together give twice the real part of what the bin gives alone.
    double multiplicity(Index input) const { return problem_.is_to_real() && !problem_.is_own_image(input) ? 2 : 1; }

    /// Since j k is ((j + k)^2 - j^2 - k^2) / 2, the transform is a correlation with the chirp exp(-pi i t^2 / n),
    /// between two multiplications by its conjugate. And a correlation is two transforms of any length that is long
    /// enough. See Bluestein, "A Linear Filtering Approach to the Computation of Discrete Fourier Transform" (1970).
    void prepare_bluestein(T* scratch, const Team& crew) {
        const Index n = problem_.n, inputs = problem_.inputs(), outputs = problem_.outputs();
        before_ = Weights(inputs);
        middle_ = Weights(length_);
        after_ = Weights(outputs);
        T* const filter = reinterpret_cast<T*>(middle_.data());
        clear(filter, 2 * length_);
        const Roots<> half_roots(2 * n);
        const double scale = scale_ / static_cast<double>(length_);
        for (Index t = 0, square = 0; t < inputs + outputs - 1; ++t) {
            const Complex<double> chirp = problem_.is_inverse ? half_roots[square].conjugate() : half_roots[square];
            if (t < inputs) before_[t] = rounded<T>(chirp.conjugate() * multiplicity(t));
            if (t < outputs) after_[t] = rounded<T>(chirp.conjugate());
            // Two transforms in one direction reverse a signal, so the chirp is laid out backwards.
            middle_[t == 0 ? 0 : length_ - t] = rounded<T>(chirp * scale);
            // Whole turns are taken off the square in integers, so the angle is exact at any length.
            for (square += 2 * t + 1; square >= 2 * n;) square -= 2 * n;
        }
        transform_alone(filter, scratch, crew);
    }

    /// One signal of pairs, in place. It would be as dear as a whole bundle, if it were not folded.
    void transform_alone(T* signal, T* scratch, const Team& crew) const {
        if constexpr (has_vectors)
            if (lanes_ > 1) {
                const FoldedPlan<T> plan(length_, problem_.is_inverse, 1, roots_, lanes_);
                return plan.run(signal, signal, Workspace<T>(plan.scratch_size(1)).data(), crew);
            }
        load({signal, 1, 2 * length_, false}, scratch);
        transform(scratch, scratch, crew);
        store(scratch, {signal, 1, 2 * length_, false});
    }

    NABLA_NOINLINE void run_bundle(const T* from, T* to, Index count, T* scratch, const Team& crew) const {
        if constexpr (has_vectors)
            if (is_folded() && method_ == Method::Direct) return folded_.run(from, to, scratch, crew);
        const Index* const in_turn = nullptr;
        T *const in_place = nullptr, *bundle = scratch;
        const bool is_halved = method_ == Method::Halved, is_inverse = problem_.is_inverse;
        const Index point = 2 * lanes_, inputs = problem_.inputs();

        if (method_ == Method::Bluestein) clear(bundle + inputs * point, (length_ - inputs) * point);
        load({from, count, problem_.input_size(), problem_.is_from_real() && !is_halved}, bundle);
        if (problem_.is_to_real()) make_real_bins_real(bundle, in_turn);
        if (is_halved && is_inverse) sweep<Blend>(bundle, in_turn, middle_.data(), length_);
        if (method_ == Method::Bluestein) sweep<Weigh>(bundle, in_turn, before_.data(), inputs, in_place);

        if (method_ == Method::Mirrored) run_mirrored(bundle, crew);
        else transform(bundle, scratch, crew);

        if (is_halved && !is_inverse) {
            std::memcpy(bundle + length_ * point, bundle, to_size(point) * sizeof(T)); // the transform is periodic
            sweep<Blend>(bundle, order(), middle_.data(), length_);
        } else if (method_ == Method::Bluestein) {
            bundle += bundle_size_;
            sweep<Weigh>(scratch, order(), middle_.data(), length_, bundle);
            transform(bundle, scratch, crew);
            sweep<Weigh>(bundle, order(), after_.data(), problem_.outputs(), in_place);
        }
        if (problem_.is_from_real()) make_real_bins_real(bundle, order());
        store(bundle, {to, count, problem_.output_size(), problem_.is_to_real() && !is_halved});
    }

    /// The inverse is a forward transform too, because the Hartley transform is real, and is its own inverse. See
    /// Bracewell, "Discrete Hartley Transform" (1983).
    void run_mirrored(T* bundle, const Team& crew) const {
        if (problem_.is_inverse) sweep<Mirror>(bundle, static_cast<const Index*>(nullptr), length_, true);
        if (is_folded()) transform(bundle, bundle, crew);
        else bundled_.run_real(bundle);
        sweep<Mirror>(bundle, order(), length_, problem_.is_inverse);
    }

    /// In an input their imaginary parts do not count, and in an output they would be rounding errors.
    void make_real_bins_real(T* bundle, const Index* order) const {
        clear(bundle + lanes_, lanes_);
        if (problem_.n % 2 == 0) clear(bundle + place_of(problem_.n / 2, order, lanes_) + lanes_, lanes_);
    }

    // What follows hides whether a bundle has all lanes, or is a single signal.

    bool is_folded() const { return has_vectors && is_folded_; }
    const Index* order() const { return is_folded() ? nullptr : bundled_.order(); }

    Index bundles_size() const {
        if (is_folded() && method_ == Method::Direct) return 0;
        return method_ == Method::Bluestein ? 2 * bundle_size_ : bundle_size_;
    }

    template <class Kernel, class... Arguments>
    void sweep(Arguments... arguments) const {
        if (is_folded()) enter_with<Kernel, Lane<T>>(arguments...);
        else widest_call<Kernel, T>(arguments...);
    }

    void load(const Rows<const T>& rows, T* bundle) const {
        if (is_folded() && !rows.is_real) std::memcpy(bundle, rows.data, to_size(rows.size) * sizeof(T));
        else sweep<LoadRows>(&rows, bundle);
    }

    void transform(T* bundle, [[maybe_unused]] T* scratch, [[maybe_unused]] const Team& crew) const {
        if constexpr (has_vectors)
            if (is_folded()) return folded_.run(bundle, bundle, scratch + bundles_size(), crew);
        bundled_.run(bundle);
    }

    void store(T* bundle, const Rows<T>& rows) const {
        if (is_folded() && !rows.is_real) std::memcpy(rows.data, bundle, to_size(rows.size) * sizeof(T));
        else sweep<StoreRows>(bundle, order(), store_scale_, &rows);
    }

    using Weights = Workspace<Complex<T>>;
    static void clear(T* numbers, Index count) { std::memset(numbers, 0, to_size(count) * sizeof(T)); }

    FourierProblem problem_;
    Index count_;
    double scale_;
    Method method_;
    Roots<> roots_;
    Index length_; ///< of the smooth transform
    Index lanes_, bundle_size_ = 0;
    T store_scale_ = 1;
    bool is_folded_ = false;
    BundlePlan<T> bundled_; ///< only one of these two is set
    FoldedPlan<T> folded_;
    Weights before_, middle_, after_; ///< for the input, for a blend or a filter, and for the output
};

} // namespace nabla::detail::NABLA_ISA::fourier
