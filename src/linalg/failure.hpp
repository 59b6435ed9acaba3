// The errors of the linear algebra, and how a `try_` call returns one instead of raising it.
#pragma once

#include "../factor/outcome.hpp"
#include "../ops/matmul.hpp"

namespace nabla::detail {

/// While it lives, `report` keeps a failure here and does not raise it. So a `try_` call applies the same primitive as
/// the plain call, and needs no exceptions.
class Attempt : Pinned {
public:
    static inline NABLA_THREAD_LOCAL Attempt* current = nullptr;

    Failure failure;

    bool failed() const { return failure.raise != nullptr; }

    /// A trace cannot know whether later values will fail, so it refuses `call`.
    template <class X>
    Result<X> result(const char* call, X value) const {
        if (failed()) return failure;
        if (body(value).is_placeholder) {
            const Override<const CallSite*> own_name(CallSite::current, nullptr);
            const CallSite site(call);
            require_elements(body(value));
        }
        return value;
    }

private:
    Override<Attempt*> scope_{current, this};
};

/// Raises an error of this kind. During an Attempt it returns false instead.
template <class Kind, class... Parts>
NABLA_COLD bool report(Parts... parts) {
    const Failure failure = Failure::of<Kind>(parts...);
    if (Attempt::current) Attempt::current->failure = failure;
    else failure.raise(failure.message.c_str());
    return false;
}

inline bool check_square(const Shape& shape) {
    if (shape.rank() >= 2 && shape.end()[-2] == shape.end()[-1]) return true;
    return report<ShapeError>("the tensor must be a square matrix, or a batch of them");
}

/// Names matrix number `item` of a tensor of this shape, by its position in the batch.
NABLA_COLD inline Message matrix_name(const Shape& shape, Index item) {
    const int rank = shape.rank() - 2;
    Index position[max_rank] = {};
    for (int axis = rank; axis-- > 0; item /= shape.begin()[axis]) position[axis] = item % shape.begin()[axis];
    return rank == 0 ? Message().add("the matrix") : Message().add("matrix ", Tuple{position, rank}, " of the batch");
}

/// Reports a kernel's fault, for matrices of this shape. An Attempt goes on after it, so the unfinished `output` is
/// cleared.
NABLA_COLD inline void report_fault(const Outcome& outcome, const Shape& shape, const Tensor& output,
                                    bool has_right_side = false) {
    std::fill_n(elements<char>(output), shape_of(output).numel() * size_of(body(output).dtype), char{0});
    Message text = matrix_name(shape, outcome.item);
    switch (outcome.fault) {
    case Fault::NonFinite: text.add(has_right_side ? " or its right side" : "", " holds NaN or Inf"); break;
    case Fault::Overflow: text.add(" gives a result that overflows"); break;
    case Fault::Singular: text.add(" is singular: pivot ", outcome.pivot, " is zero"); break;
    case Fault::NotPositiveDefinite:
        text.add(" is not positive definite: pivot ", outcome.pivot, " is not above zero");
        break;
    default: text.add(" did not converge");
    }
    report<LinalgError>(text.c_str());
}

[[noreturn]] NABLA_COLD inline void refuse_matrix(const Shape& shape, Index item, const char* complaint) {
    fail<LinalgError>(matrix_name(shape, item).c_str(), complaint);
}

/// Raises an error about the first of some Bool matrices that has a true entry. It has no output: it is how a gradient
/// rule, which reads no element, refuses a matrix at which there is no gradient.
struct RefuseAny : Discrete<1> {
    static constexpr const char* name = "refuse_any";
    static constexpr bool checks_values = true;
    struct Attributes {
        Attribute<const char*> complaint;
    };

    NABLA_LAZY static Spec infer(Attributes, const Tensor&) { return {}; }

    NABLA_LAZY static void eval(Attributes a, const Tensor& mask, const Tensor&) {
        const Shape& shape = shape_of(mask);
        const Tensor flags = dense(mask, DType::Bool);
        const bool* const first = elements<bool>(flags);
        const Index at = std::find(first, first + shape.numel(), true) - first;
        if (at < shape.numel()) refuse_matrix(shape, at / (shape[-2] * shape[-1]), a.complaint);
    }
};
NABLA_PRIMITIVE(RefuseAny);

NABLA_LAZY void refuse_any(const Tensor& mask, const char* complaint) { apply<RefuseAny>({complaint}, mask); }

} // namespace nabla::detail
