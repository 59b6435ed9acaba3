// Makes one call of each row between two marks, for neon.py to find in qemu's trace. Each line of the output describes
// one call: its row, whose it is, and its elements or multiply-adds.
#include "nablatensor.hpp"

#include <cstdio>
#include <vector>

// OpenBLAS's Fortran interface needs no header.
extern "C" {
void sgemm_(const char*, const char*, const int*, const int*, const int*, const float*, const float*, const int*,
            const float*, const int*, const float*, float*, const int*);
void dgemm_(const char*, const char*, const int*, const int*, const int*, const double*, const double*, const int*,
            const double*, const int*, const double*, double*, const int*);
void sgemv_(const char*, const int*, const int*, const float*, const float*, const int*, const float*, const int*,
            const float*, float*, const int*);

[[gnu::noinline]] void mark_trace() { __asm__ __volatile__("" ::: "memory"); }
}

namespace {

using nabla::Tensor;

/// Every operand is the start of these numbers, which lie between -2 and 2.
template <class T>
const T* numbers() {
    static std::vector<T> values;
    while (values.size() < 1 << 16) values.push_back(static_cast<T>(values.size() * 37 % 101) / 25 - 2);
    return values.data();
}

template <class T = float>
Tensor operand(const nabla::Shape& shape) {
    return Tensor::from(std::vector<T>(numbers<T>(), numbers<T>() + shape.numel()), shape);
}

/// The first call fills the pool of memory.
template <class Call>
void trace(const char* row, const char* library, std::int64_t work, const Call& call) {
    static_cast<void>(call());
    mark_trace();
    static_cast<void>(call());
    mark_trace();
    std::printf("%s\t%s\t%lld\n", row, library, static_cast<long long>(work));
}

/// OpenBLAS's matrices lie by columns, so it is asked for the transpose of the product.
template <class T>
void trace_product(const char* row, int rows, int columns, int depth, bool b_transposed = false) {
    const Tensor a = operand<T>({rows, depth});
    const Tensor b = b_transposed ? operand<T>({columns, depth}).transpose() : operand<T>({depth, columns});
    const std::int64_t work = std::int64_t{rows} * columns * depth;
    trace(row, "NablaTensor", work, [&] { return a.matmul(b); });

    std::vector<T> c(static_cast<std::size_t>(rows) * static_cast<std::size_t>(columns));
    const T *const x = numbers<T>(), one = 1, zero = 0;
    const char* const form = b_transposed ? "T" : "N";
    const int stride = b_transposed ? depth : columns, b_rows = b_transposed ? columns : depth, step = 1;
    trace(row, "OpenBLAS", work, [&] {
        if constexpr (std::is_same_v<T, double>)
            dgemm_(form, "N", &columns, &rows, &depth, &one, x, &stride, x, &depth, &zero, c.data(), &columns);
        else if (rows == 1) sgemv_(form, &stride, &b_rows, &one, x, &stride, x, &step, &zero, c.data(), &step);
        else sgemm_(form, "N", &columns, &rows, &depth, &one, x, &stride, x, &depth, &zero, c.data(), &columns);
    });
}

} // namespace

int main() {
    nabla::set_num_threads(1);
    trace_product<float>("F32 16 x 16 x 16", 16, 16, 16);
    trace_product<float>("F32 50 x 50 x 50", 50, 50, 50);
    trace_product<float>("F32 192 x 192 x 192", 192, 192, 192);
    trace_product<float>("F32 32 x 128 x 256, b transposed", 32, 128, 256, true);
    trace_product<double>("F64 50 x 50 x 50", 50, 50, 50);
    trace_product<double>("F64 128 x 128 x 128", 128, 128, 128);
    trace_product<float>("F32 matrix x vector, 256", 1, 256, 256, true);
    trace_product<float>("F32 vector x matrix, 256", 1, 256, 256);

    const Tensor x = operand({64, 256}), short_rows = operand({1024, 15}), bias = operand({15});
    const Tensor mask = x.gt(0), image = operand({1, 16, 32, 32}), filters = operand({16, 1, 3, 3});
    const auto trace_ours = [](const char* row, const Tensor& input, const auto& call) {
        trace(row, "NablaTensor", input.numel(), call);
    };
    trace_ours("add", x, [&] { return x + x; });
    trace_ours("add to rows of 15", short_rows, [&] { return short_rows + bias; });
    trace_ours("relu", x, [&] { return x.relu(); });
    trace_ours("greater", x, [&] { return x.gt(x); });
    trace_ours("where", x, [&] { return nabla::where(mask, x, x); });
    trace_ours("round", x, [&] { return x.round(); });
    trace_ours("exp", x, [&] { return x.exp(); });
    trace_ours("tanh", x, [&] { return x.tanh(); });
    trace_ours("gelu", x, [&] { return x.gelu(); });
    trace_ours("sum", x, [&] { return x.sum(); });
    trace_ours("max", x, [&] { return x.max(); });
    trace_ours("softmax", x, [&] { return x.softmax(1); });
    trace_ours("softmax of rows of 15", short_rows, [&] { return short_rows.softmax(1); });
    trace_ours("transpose", x, [&] { return x.transpose().contiguous(); });
    const auto depthwise = nabla::ConvOptions().padding(1).groups(16);
    trace_ours("depthwise 3 x 3", image, [&] { return image.conv2d(filters, depthwise); });
    const Tensor small_image = operand({1, 16, 14, 14}), all_filters = operand({8, 16, 3, 3});
    const auto halving = nabla::ConvOptions().padding(1).stride(2);
    trace_ours("3 x 3 with stride 2", small_image, [&] { return small_image.conv2d(all_filters, halving); });
}
