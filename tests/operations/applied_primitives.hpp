// Which primitives a test has reached.
#pragma once

#include "../support.hpp"

#include <map>
#include <set>

namespace operations {

/// Hears of all that this thread applies while it lives.
class AppliedPrimitives final : public nabla::detail::Tracer {
public:
    /// A name for each. The elementwise ones count as one.
    std::multiset<std::string> names() const {
        std::multiset<std::string> result;
        for (const auto& primitive : primitives_) result.insert(primitive.second);
        return result;
    }

    /// A primitive has one table for Tensors and one for Vars, so its `infer` is what tells it from others.
    void applied(const nabla::detail::Application& a) override {
        primitives_.emplace(reinterpret_cast<std::uintptr_t>(a.primitive.infer), a.primitive.name);
    }

    bool repeats_draw(nabla::detail::StreamPosition&) override { return false; }

private:
    std::map<std::uintptr_t, std::string> primitives_;
};

} // namespace operations
