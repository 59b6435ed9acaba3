// Checking class labels and the ids of embeddings. Unlike indices, they cannot count from the end.
#pragma once

#include "../ops/indexing.hpp"

namespace nabla::detail {

enum class LabelKind : std::uint8_t { Class, EmbeddingId };

/// Checks that whole numbers lie from 0 to below `limit`, and gives them as I64. A class may also be -100, which marks
/// a row to skip. So for classes the second output counts the others, as one number on the CPU.
struct CheckLabels : Discrete<1> {
    static constexpr const char* name = "check_labels";
    static constexpr int outputs = 2;
    static constexpr bool evals_anywhere = true;
    static constexpr bool checks_values = true;
    struct Attributes {
        Index limit;
        Attribute<LabelKind> kind;
        Index batch_axes = 0; ///< that `vmap` has put in front; each of its samples has a count of its own
    };

    NABLA_LAZY static std::array<Spec, 2> infer(Attributes a, const Tensor& labels) {
        Dims samples;
        for (Index axis = 0; axis < a.batch_axes; ++axis) samples.push_back(shape_of(labels).begin()[axis]);
        return {Spec(shape_of(labels), DType::I64),
                a.kind == LabelKind::Class ? Spec(samples, DType::I64, Device::cpu()) : Spec()};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& labels, const Tensor& numbers, const Tensor& count) {
        const Index total = shape_of(labels).numel();
        const Index each = extent_of(shape_of(labels), static_cast<int>(a.batch_axes), shape_of(labels).rank());
        if (count.defined()) std::fill_n(elements<Index>(count), shape_of(count).numel(), each);
        if (is_known_below(labels, a.limit)) { // a device need not be waited for
            fill_from(numbers, labels);
        } else {
            const Tensor given = whole_numbers(labels);
            const Index* const first = elements<Index>(given);
            for (const Index* label = first; label != first + total; ++label) {
                if (*label >= 0 && *label < a.limit) continue;
                if (a.kind == LabelKind::EmbeddingId)
                    fail<ShapeError>("id ", *label, " is out of range for ", a.limit, " embeddings");
                if (*label != -100) fail<ShapeError>("label ", *label, " is out of range for ", a.limit, " classes");
                --elements<Index>(count)[(label - first) / each];
            }
            if (device_of(numbers).is_cpu()) std::copy_n(first, total, elements<Index>(numbers));
            else fill_from(numbers, given);
        }
    }
};
NABLA_PRIMITIVE(CheckLabels);

} // namespace nabla::detail
