// Principal components of the handwritten digits (data/README.md), by the singular value decomposition.
//
//     pca [examples/data/digits.csv]
#include "nablatensor.hpp"

#include <iomanip>
#include <iostream>

using namespace nabla;

namespace {

constexpr int pixels = 64;

/// Each place shows the digit that most often lands there, if at least two of them do.
void plot(const Tensor& points, const Tensor& labels) {
    constexpr int width = 72, height = 26, classes = 10;
    const Tensor unit = (points - points.min(0)) / (points.max(0) - points.min(0));
    const Tensor cells = (unit * tensor({width - 1, height - 1})).round().matmul(tensor({1, width}));
    const Tensor counts = (cells * classes + labels).bincount(height * width * classes).reshape(height, width, classes);
    const Tensor winners = where(counts.max(2) >= 2, counts.argmax(2) + int{'0'}, int{' '});
    for (const std::vector<int>& line : winners.to_vector2d<int>()) {
        for (const int symbol : line) std::cout << static_cast<char>(symbol);
        std::cout << '\n';
    }
}

} // namespace

int main(int argc, char** argv) try {
    // One row for each digit: its pixels, and then its label.
    const Tensor table =
        load_csv(argc > 1 ? argv[1] : "examples/data/digits.csv", CsvOptions().dtype(DType::F64)).values;
    const Tensor images = table(Slice(), Slice(0, pixels)), labels = table(Slice(), pixels);
    const Tensor centred = images - images.mean(0);

    // The columns of v are the directions of greatest variance, and u s holds each image's coordinates along them.
    const auto [u, s, v] = centred.svd();
    const Tensor coordinates = u * s;
    const Tensor variances = s.square() / (images.size(0) - 1);
    const Tensor explained = variances.cumsum(0) / variances.sum();

    std::cout << "The digits along their first two principal components:\n";
    plot(coordinates(Slice(), Slice(0, 2)), labels);
    for (const int count : {2, 10, 30})
        std::cout << std::setw(2) << count << " components explain " << std::setprecision(3)
                  << 100 * explained.at({count - 1}) << "% of the variance\n";

    // What ten components miss is just the variance of the others (Eckart and Young).
    const Slice kept(0, 10), others(10, {});
    const Tensor rebuilt = coordinates(Slice(), kept).matmul(v(Slice(), kept).transpose());
    const bool loses_the_rest = allclose((centred - rebuilt).norm(), s[others].norm(), 1e-10);
    const bool matches_eigh = allclose(cov(images.transpose()).eigvalsh().flip(0), variances, 1e-10, 1e-10);
    const bool has_three_blank_pixels = centred.matrix_rank().item() == pixels - 3;
    if (!loses_the_rest || !matches_eigh || !has_three_blank_pixels) throw Error("the components are wrong");
    return 0;
} catch (const std::exception& error) {
    std::cerr << "pca: " << error.what() << '\n';
    return 1;
}
