// What a Fourier transform is asked to do, and the sizes that follow from it.
#pragma once

#include "../../core/config.hpp"

namespace nabla::detail {

struct FourierProblem {
    Index n;
    bool is_inverse;
    /// The signal is real: the input, or for an inverse the output. The upper half of its spectrum would mirror the
    /// lower, and is left out.
    bool is_real;

    Index bins() const { return is_real ? n / 2 + 1 : n; }
    Index inputs() const { return is_inverse ? bins() : n; }
    Index outputs() const { return is_inverse ? n : bins(); }
    bool is_from_real() const { return is_real && !is_inverse; }
    bool is_to_real() const { return is_real && is_inverse; }
    Index input_size() const { return is_from_real() ? n : 2 * inputs(); }
    Index output_size() const { return is_to_real() ? n : 2 * outputs(); }

    /// Whether a bin of a real signal is its own mirror image, and so is real. Each other bin stands for two.
    bool is_own_image(Index bin) const { return bin == 0 || 2 * bin == n; }
};

} // namespace nabla::detail
