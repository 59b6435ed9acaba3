// solve, cholesky, qr, eigh and svd on one thread: square, tall, and thousands of tiny matrices in a batch.
#pragma once

#include "contender.hpp"

#include <limits>

namespace bench {

enum class Call { solve, cholesky, qr, eigh, svd };

struct Size {
    std::int64_t rows, columns = rows, count = 1; ///< there are never more columns than rows
};

struct Case : Row, Size {
    Call call;
    bool is_against_jacobi; ///< the only peer is gejsv, LAPACK's own Jacobi SVD
};

inline std::vector<Case> cases() {
    const Size sizes[] = {
        {4},          {8},          {16},         {32},           {64}, {100}, {256}, {500}, {512}, {1024}, // square
        {200, 20},    {4096, 32},   {2000, 200},                                                            // tall
        {3, 3, 4096}, {4, 4, 4096}, {8, 8, 2048}, {16, 16, 1024},                                           // batches
    };

    const struct {
        const char* title;
        Call call;
        bool is_against_jacobi;
    } calls[] = {{"direct: solve", Call::solve, false}, {"direct: cholesky", Call::cholesky, false},
                 {"direct: qr", Call::qr, false},       {"Jacobi: eigh", Call::eigh, false},
                 {"Jacobi: svd", Call::svd, false},     {"gejsv: svd", Call::svd, true}};
    std::vector<Case> all;
    for (const auto& [title, call, is_against_jacobi] : calls) {
        for (const bool is_f64 : {false, true}) {
            const double epsilon =
                is_f64 ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
            for (const Size& size : sizes) {
                if (size.rows != size.columns && call != Call::qr && call != Call::svd) continue;
                if (size.rows == 500 && call != Call::eigh) continue; // 512 says as much of the others
                const Sizes shape =
                    size.count > 1 ? Sizes{size.count, size.rows, size.columns} : Sizes{size.rows, size.columns};
                const std::string name = title + std::string(is_f64 ? " F64 " : " F32 ") + to_text(shape);
                all.push_back({{name, 1, is_f64, 0, 0, 30 * epsilon * static_cast<double>(size.columns)},
                               size,
                               call,
                               is_against_jacobi});
            }
        }
    }
    return all;
}

} // namespace bench
