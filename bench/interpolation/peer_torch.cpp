#include "peer_torch.hpp"
#include "cases.hpp"

#include <ATen/ops/upsample_bicubic2d.h>
#include <ATen/ops/upsample_bicubic2d_backward.h>
#include <ATen/ops/upsample_bilinear2d.h>
#include <ATen/ops/upsample_bilinear2d_backward.h>
#include <ATen/ops/upsample_linear1d.h>
#include <ATen/ops/upsample_nearest1d.h>
#include <ATen/ops/upsample_nearest2d.h>
#include <ATen/ops/upsample_nearest2d_backward.h>

namespace {

using namespace bench;
using at::Tensor;

Tensor resized(const Tensor& x, const Case& row) {
    const at::IntArrayRef size = row.size;
    if (size.size() == 1)
        return row.mode == Mode::Nearest ? at::upsample_nearest1d(x, size) : at::upsample_linear1d(x, size, false);
    if (row.mode == Mode::Nearest) return at::upsample_nearest2d(x, size);
    return row.mode == Mode::Linear ? at::upsample_bilinear2d(x, size, false) : at::upsample_bicubic2d(x, size, false);
}

Tensor gradient(const Tensor& upstream, const Case& row) {
    const at::IntArrayRef size = row.size, input = row.input;
    if (row.mode == Mode::Nearest) return at::upsample_nearest2d_backward(upstream, size, input);
    if (row.mode == Mode::Linear) return at::upsample_bilinear2d_backward(upstream, size, input, false);
    return at::upsample_bicubic2d_backward(upstream, size, input, false);
}

Job prepare(const Case& row) {
    if (row.is_backward)
        return job_of([row, upstream = random_tensor(row.output(), 2)] { return gradient(upstream, row); });
    return job_of([row, x = random_tensor(row.input, 1)] { return resized(x, row); });
}

} // namespace

int main() { return serve_torch(cases(), prepare); }
