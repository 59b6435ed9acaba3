#include "nabla.hpp"
#include "cases.hpp"

namespace {

using namespace bench;

Job prepare(const Case& row) {
    const nabla::Tensor x = random_tensor(row.input(), 1, row.is_f64);
    if (row.kind == Kind::Fft) return job_of([=] { return x.fft(); });
    if (row.kind == Kind::Rfft) return job_of([=] { return x.rfft(); });
    return job_of([x, n = row.n] { return x.irfft(n); });
}

} // namespace

int main() { return serve_nabla(cases(), prepare); }
