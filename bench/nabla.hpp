// What NablaTensor's contenders share. They use its public interface, so every call checks its operands and allocates
// its result.
#pragma once

#include "nablatensor.hpp"

#include "contender.hpp"

#include <memory>
#include <sstream>

// A BASELINE header may lack this variable of ours, and then gets a stand-in.
namespace bench::stand_ins {
inline bool last_pass_went_back;
}
namespace nabla::detail {
using namespace bench::stand_ins;
}

namespace bench {

inline nabla::Device device() {
    const char* const name = std::getenv("BENCH_DEVICE");
    return nabla::Device::parse(name ? name : "cpu");
}

template <class T>
nabla::Tensor tensor_of(const std::vector<T>& values, const Sizes& sizes) {
    return nabla::Tensor::from(values, sizes).on(device());
}

inline nabla::Tensor random_tensor(const Sizes& sizes, unsigned seed, bool is_f64 = false, float low = -1,
                                   float high = 1) {
    return is_f64 ? tensor_of(uniform<double>(numel(sizes), seed, low, high), sizes)
                  : tensor_of(uniform<float>(numel(sizes), seed, low, high), sizes);
}

inline Values values_of(const nabla::Tensor& x) { return x.to_vector<double>(); }

/// For a function that returns a Tensor. Our passes over memory alternate in direction, which would let a call find its
/// operands in the cache only because the benchmark repeats it. So every call starts forwards.
template <class Compute>
Job job_of(const Compute& compute) {
    const auto run = [=] {
        nabla::detail::last_pass_went_back = true;
        static_cast<void>(compute());
    };
    return {run, [=] { return values_of(compute()); }};
}

/// Of the model that was compiled last.
inline std::function<std::size_t()> block_bytes = [] { return 0; };

/// The most that a warm call holds beyond what stays between calls, with the block of a compiled model. That leaves out
/// weights, packed or not, their gradients, an optimizer's state and the plans.
inline double activation_bytes(const Job& job) {
    // The library remembers only its highest peak, so this lifts the call above all earlier ones.
    const nabla::Tensor ballast = nabla::Tensor::zeros({nabla::memory_stats().peak}, nabla::DType::U8);
    const std::size_t before = nabla::memory_stats().live;
    job.run();
    return static_cast<double>(nabla::memory_stats().peak - before + block_bytes());
}

/// `model` as it is, or compiled in the build of that name.
template <class Model>
auto as_built(Model model) {
#ifdef BENCH_COMPILES
    const auto compiled = std::make_shared<decltype(nabla::compile(model))>(nabla::compile(std::move(model)));
    block_bytes = [compiled] { return compiled->block_bytes(); };
    return [compiled](const auto&... arguments) { return (*compiled)(arguments...); };
#else
    return model;
#endif
}

template <class Case>
int serve_nabla(const std::vector<Case>& cases, Job (*prepare)(const Case&)) {
    std::ostringstream description;
    description << nabla::build_info() << "; on " << device();
    return serve(description.str(), cases, [=](const Case& row) {
        nabla::set_num_threads(row.threads);
        if (!device().is_cpu() && (row.is_f64 || row.threads > 1)) return Job{};
        Job job = prepare(row);
        job.activation_bytes = activation_bytes;
        if (!device().is_cpu()) job.wait = [x = random_tensor({}, 0)] { x.eval(); };
        return job;
    });
}

} // namespace bench
