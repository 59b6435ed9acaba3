// What every factorization takes and reports. None of them raises an error but for memory: linalg/ words the rest.
#pragma once

#include "../core/config.hpp"

namespace nabla::detail {

/// Matrices of one shape, each row by row, one after the other. Results are laid out alike. No extent is 0.
struct MatrixBatch {
    Index count;
    Index rows;
    Index columns;
};

enum class Fault : std::uint8_t { None, NonFinite, Overflow, NotPositiveDefinite, Singular, NoConvergence };

/// After a fault the results are unspecified.
struct Outcome {
    Fault fault = Fault::None;
    Index item = 0;  ///< the first matrix of the batch that has one
    Index pivot = 0; ///< counted from 0, where a pivot is to blame

    bool failed() const { return fault != Fault::None; }
};

} // namespace nabla::detail
