// pocketfft at its best: with its cache of plans, as SciPy builds it, and a result that is already allocated. It puts a
// signal in each lane of the widest vectors.
#include "cases.hpp"

#define POCKETFFT_CACHE_SIZE 16
#include <memory>
#include <pocketfft.h>

namespace {

using namespace bench;

template <class T>
Job prepare_in(const Case& row) {
    using Complex = std::complex<T>;
    const auto x = std::make_shared<std::vector<T>>(uniform<T>(numel(row.input()), 1));
    const auto y = std::make_shared<std::vector<T>>(numel(row.output()));
    const auto strides_of = [](const Sizes& sizes) {
        const std::ptrdiff_t point = sizes.size() == 3 ? sizeof(Complex) : sizeof(T);
        return pocketfft::stride_t{sizes[1] * point, point};
    };
    const pocketfft::shape_t shape{std::size_t(row.count), std::size_t(row.n)}, axes{1};
    const pocketfft::stride_t in = strides_of(row.input()), out = strides_of(row.output());
    const auto run = [=] {
        const auto* const from = reinterpret_cast<const Complex*>(x->data());
        auto* const to = reinterpret_cast<Complex*>(y->data());
        if (row.kind == Kind::Fft) pocketfft::c2c(shape, in, out, axes, true, from, to, T{1}, row.threads);
        else if (row.kind == Kind::Rfft) pocketfft::r2c(shape, in, out, 1, true, x->data(), to, T{1}, row.threads);
        else pocketfft::c2r(shape, in, out, 1, false, from, y->data(), T{1} / row.n, row.threads);
    };
    return {run, [=] {
                run();
                return Values(y->begin(), y->end());
            }};
}

Job prepare(const Case& row) { return row.is_f64 ? prepare_in<double>(row) : prepare_in<float>(row); }

} // namespace

int main() { return serve("pocketfft", cases(), prepare); }
