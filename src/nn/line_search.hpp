// A search along a line for a point that meets the strong Wolfe conditions: algorithms 3.5 and 3.6 of Nocedal and
// Wright, "Numerical Optimization" (2006), with PyTorch's constants and safeguards, so that both take the same steps.
#pragma once

#include "../tensor/tensor.hpp"

namespace nabla::detail {

struct LinePoint {
    double position;
    double loss; ///< infinite where the function failed
    double slope;
    Tensor gradient;

    bool failed() const { return !is_finite_number(loss); }
};

/// Where the cubic with the losses and slopes of two points is least, within bounds.
inline double cubic_minimum(const LinePoint& a, const LinePoint& b, double lowest, double highest) {
    const LinePoint &left = a.position <= b.position ? a : b, &right = a.position <= b.position ? b : a;
    const double width = right.position - left.position;
    const double bend = left.slope + right.slope - 3 * (right.loss - left.loss) / width;
    const double root = std::sqrt(bend * bend - left.slope * right.slope);
    const double least = right.position - width * ((right.slope + root - bend) / (right.slope - left.slope + 2 * root));
    return is_not_a_number(least) ? (lowest + highest) / 2 : std::clamp(least, lowest, highest);
}

/// `evaluate(position)` gives a LinePoint.
template <class Evaluate>
class WolfeSearch {
public:
    /// `start` is at 0, and slopes down. Positions closer than `resolution` count as one.
    WolfeSearch(const Evaluate& evaluate, LinePoint start, Index most_trials, double resolution)
        : evaluate_(evaluate), start_(std::move(start)), most_trials_(most_trials), resolution_(resolution) {}

    /// The trials that gave a loss.
    Index trials() const { return trials_; }

    /// Goes further and further, until a good point is found or enclosed. The result is never worse than the start.
    LinePoint from(double guess) {
        LinePoint previous = start_, point = trial(guess);
        while (may_go_on()) {
            if (!is_low_enough(point) || (trials_ > 2 && point.loss >= previous.loss)) return zoom(previous, point);
            if (is_flat_enough(point)) return point;
            if (point.slope >= 0) return zoom(previous, point);
            const double next = cubic_minimum(
                previous, point, point.position + 0.01 * (point.position - previous.position), 10 * point.position);
            previous = std::exchange(point, trial(next));
        }
        return point.loss < start_.loss ? point : start_;
    }

private:
    bool is_low_enough(const LinePoint& point) const {
        return point.loss <= start_.loss + 1e-4 * point.position * start_.slope;
    }
    bool is_flat_enough(const LinePoint& point) const { return std::abs(point.slope) <= -0.9 * start_.slope; }

    /// A small budget is overdrawn until some point is better than the start, or the next search would only repeat
    /// this one. For the same reason failures have a limit of their own.
    bool may_go_on() const { return (trials_ <= most_trials_ || (!has_improved_ && trials_ <= 25)) && failures_ < 64; }

    LinePoint trial(double position) {
        LinePoint point = evaluate_(position);
        ++(point.failed() ? failures_ : trials_);
        has_improved_ = has_improved_ || point.loss < start_.loss;
        return point;
    }

    /// Narrows an interval, of which `low` is the better end.
    LinePoint zoom(LinePoint low, LinePoint high) {
        if (high.loss < low.loss) std::swap(low, high);
        bool was_near_end = false;
        while (may_go_on() && std::abs(high.position - low.position) >= resolution_) {
            const double left = std::min(low.position, high.position), right = std::max(low.position, high.position);
            double next = high.failed() ? low.position + (high.position - low.position) / 4
                                        : cubic_minimum(low, high, left, right);
            // Trials that keep to one end would hardly shrink the interval.
            const double margin = 0.1 * (right - left);
            const bool is_near_end = std::min(right - next, next - left) < margin;
            const bool is_moved = is_near_end && (was_near_end || next >= right || next <= left);
            if (is_moved) next = right - next < next - left ? right - margin : left + margin;
            was_near_end = is_near_end && !is_moved;

            LinePoint point = trial(next);
            if (!is_low_enough(point) || point.loss >= low.loss) {
                high = std::move(point);
                if (high.loss < low.loss) std::swap(low, high);
                continue;
            }
            if (is_flat_enough(point)) return point;
            if (point.slope * (high.position - low.position) >= 0) std::swap(high, low);
            low = std::move(point);
        }
        return low;
    }

    const Evaluate& evaluate_;
    LinePoint start_;
    Index most_trials_; ///< after the first
    double resolution_;
    Index trials_ = 0;
    Index failures_ = 0;
    bool has_improved_ = false;
};

} // namespace nabla::detail
