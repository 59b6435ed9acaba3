// Tests a classifier on the held-out digits, against their labels and against PyTorch.
#pragma once

#include "nablatensor.hpp"

struct Score {
    std::size_t digits = 0;
    std::size_t correct = 0;
    std::size_t like_pytorch = 0; ///< digits whose ten logits are all within the tolerance
};

/// `classify` maps the 64 bytes of one image to ten logits.
template <class Classify>
Score score(const Classify& classify, const nabla::TensorMap& samples, const char* expected_name, double tolerance) {
    const nabla::Tensor &images = samples.at("test.images"), &labels = samples.at("test.labels");
    const nabla::Tensor& expected = samples.at(expected_name);
    Score result;
    for (int i = 0; i < labels.numel(); ++i, ++result.digits) {
        const nabla::Tensor logits = classify(images[i]);
        if (logits.argmax(-1).item() == labels.at({i})) ++result.correct;
        bool is_close = true;
        for (int digit = 0; digit < 10; ++digit)
            is_close &= std::abs(logits.at({digit}) - expected.at({i, digit})) <= tolerance;
        if (is_close) ++result.like_pytorch;
    }
    return result;
}
