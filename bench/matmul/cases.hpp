// Matrix products. A row is named by its dtype and m x k x n, for an m x k matrix times a k x n one.
#pragma once

#include "contender.hpp"

namespace bench {

/// Which operands are stored transposed. Otherwise a matrix lies row by row.
enum class Form { ab, at_b, a_bt, at_bt };

struct Case : Row {
    std::int64_t m, k, n, batch;
    bool a_transposed, b_transposed;

    /// As they lie in memory.
    Sizes a_sizes() const { return a_transposed ? stacked(k, m) : stacked(m, k); }
    Sizes b_sizes() const { return b_transposed ? stacked(n, k) : stacked(k, n); }
    Sizes c_sizes() const { return stacked(m, n); }

private:
    Sizes stacked(std::int64_t rows, std::int64_t columns) const {
        return batch > 1 ? Sizes{batch, rows, columns} : Sizes{rows, columns};
    }
};

inline Case product(int bits, int threads, const Sizes& mkn, Form form = Form::ab, std::int64_t batch = 1) {
    const char* const form_names[] = {"", " A'B", " AB'", " A'B'"};
    Row row{"F" + std::to_string(bits) + " " + (batch > 1 ? std::to_string(batch) + " of " : "") + to_text(mkn) +
                form_names[static_cast<int>(form)] + (threads > 1 ? ", 2 threads" : ""),
            threads, bits == 64};
    row.tolerance = row.is_f64 ? 1e-13 : 2e-5;
    const std::int64_t m = mkn[0], k = mkn[1], n = mkn[2];
    // With a vector, each element of the matrix is used once, so memory sets the limit.
    if (m == 1 || n == 1) row.bytes = static_cast<double>(batch * (m * k + k * n + m * n) * bits) / 8;
    else row.flops = static_cast<double>(2 * batch * m * k * n);
    return {row, m, k, n, batch, form == Form::at_b || form == Form::at_bt, form == Form::a_bt || form == Form::at_bt};
}

inline std::vector<Case> cases() {
    std::vector<Case> all;
    for (const int n : {4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048}) all.push_back(product(32, 1, {n, n, n}));
    for (const int n : {4, 12, 48, 192, 1024}) all.push_back(product(64, 1, {n, n, n}));
    for (const int n : {128, 512, 2048}) all.push_back(product(32, 2, {n, n, n}));
    for (const int n : {96, 1000}) all.push_back(product(64, 2, {n, n, n}));
    all.insert(all.end(), {
                              // Odd sizes
                              product(32, 1, {6, 6, 6}),
                              product(32, 1, {7, 7, 7}),
                              product(32, 1, {33, 33, 33}),
                              product(32, 1, {97, 131, 67}),
                              product(32, 1, {100, 100, 100}),
                              product(32, 2, {509, 257, 383}),
                              product(64, 1, {23, 19, 29}),
                              product(64, 1, {257, 257, 257}),
                              // Skinny
                              product(32, 1, {4096, 64, 16}),
                              product(32, 1, {2000, 500, 10}),
                              product(32, 1, {8, 1024, 1024}),
                              product(32, 1, {1024, 8, 1024}),
                              product(32, 2, {32, 8192, 32}),
                              product(64, 1, {1000, 1000, 4}),
                              product(64, 2, {24, 512, 2048}),
                              // A matrix and a vector
                              product(32, 1, {64, 64, 1}),
                              product(32, 1, {1024, 1024, 1}),
                              product(32, 1, {1, 256, 256}),
                              product(32, 2, {1, 2048, 2048}),
                              product(32, 2, {1, 768, 3072}, Form::a_bt),
                              product(64, 1, {300, 200, 1}),
                              product(64, 1, {1, 2048, 2048}),
                              // Transposed, as in a linear layer and its gradients
                              product(32, 1, {4, 768, 768}, Form::a_bt),
                              product(32, 1, {16, 512, 2048}, Form::a_bt),
                              product(32, 2, {32, 784, 256}, Form::a_bt),
                              product(32, 1, {512, 512, 512}, Form::a_bt),
                              product(32, 1, {256, 64, 784}, Form::at_b),
                              product(32, 2, {768, 768, 768}, Form::at_b),
                              product(64, 1, {40, 40, 40}, Form::a_bt),
                              product(64, 1, {300, 300, 300}, Form::at_bt),
                              // Batched
                              product(32, 1, {4, 4, 4}, Form::ab, 1000),
                              product(32, 1, {32, 32, 32}, Form::ab, 64),
                              product(32, 2, {128, 64, 128}, Form::a_bt, 24),
                              product(64, 2, {20, 20, 20}, Form::ab, 256),
                          });
    return all;
}

} // namespace bench
