// The rows of the matrix products and einsum.
#pragma once

#include "indexing.hpp"

namespace operations {

/// The matrix product under NumPy's rules.
inline Array times(const Array& a, const Array& b) {
    const Array left = a.rank() == 1 ? with_axis(a, 0) : a, right = b.rank() == 1 ? with_axis(b, 1) : b;
    const Array product = reduced(sum_of, with_axis(left, -1) * with_axis(right, -3), -2);
    const Dims shape = a.rank() == 1 ? product.shape.without(-2) : Dims(product.shape);
    return reshaped(product, b.rank() == 1 ? shape.without(-1) : shape);
}

/// Einstein's summation as a loop over every value of every letter. The equation has an arrow, and no ellipsis.
inline Array contracted(const std::string& equation, const Array& x, const Array& y = {}, const Array& z = {}) {
    const std::size_t arrow = equation.find("->");
    std::istringstream terms(equation.substr(0, arrow));
    const Array* const operands[] = {&x, &y, &z};
    std::string letters;
    Dims extents;
    Axes axes[3], output;
    std::size_t count = 0;
    for (std::string term; std::getline(terms, term, ','); ++count) {
        for (const char letter : term) {
            if (letters.find(letter) == std::string::npos) {
                letters += letter;
                extents.push_back(1);
            }
            const Int extent = operands[count]->shape[axes[count].rank()];
            if (extent != 1) extents = extents.with(letters.find(letter), extent);
            axes[count].push_back(static_cast<Int>(letters.find(letter)));
        }
    }
    for (const char letter : equation.substr(arrow + 2)) output.push_back(static_cast<Int>(letters.find(letter)));
    Array result(picked(extents, output), 0);
    for (const Dims& i : positions(extents)) {
        double product = 1;
        for (std::size_t term = 0; term < count; ++term) product *= (*operands[term])[picked(i, axes[term])];
        result[picked(i, output)] += product;
    }
    return result;
}

inline Array cross_product(const Array& x, const Array& y, Int axis) {
    const auto later = [axis](const Dims& i, Int steps) { return i.with(axis, (i[axis] + steps) % 3); };
    return EACH(common_shape(x.shape, y.shape), x[later(i, 1)] * y[later(i, 2)] - x[later(i, 2)] * y[later(i, 1)]);
}

inline Array kronecker_product(const Array& x, const Array& y) {
    const int rank = std::max(x.rank(), y.rank());
    const Shape a = x.shape.padded(rank), b = y.shape.padded(rank);
    const auto combined = [&](const Dims& major, const Dims& minor) {
        Dims result;
        for (int axis = 0; axis < rank; ++axis) result.push_back(major[axis] * b[axis] + minor[axis]);
        return result;
    };
    Array product(combined(a, origin_of(b)), 0);
    for (const Dims& i : positions(a))
        for (const Dims& j : positions(b)) product[combined(i, j)] = x[i] * y[j];
    return product;
}

/// A row for einsum. The second equation is the first with its output and any ellipsis spelled out.
#define EINSUM(equation, spelled_out, cases, gives, ...)                                                               \
    ROW(einsum, einsum(equation, __VA_ARGS__), contracted(spelled_out, __VA_ARGS__), cases, gives)

inline std::vector<Row> product_rows() {
    static constexpr Row rows[] = {
        ROW(matmul, matmul(x, y), times(x, y),
            "(m,k) (k,n) | (k) (k) | (2,3) (3) | (3) (3,2) | (2,2,3) (3) | (3) (2,3,2) | (b,2,3) (3,2) | (2,3) (2,3,2) "
            "| "
            "(2,1,2,3) (3,3,1) | (b,2,k) (b,k,3)",
            Gives::Arithmetic),
        ROW(batched_matmul, batched_matmul(x, y), times(x, y), "(b,m,k) (b,k,n)", Gives::Arithmetic),
        ROW(dot, dot(x, y), times(x, y), "(k) (k)", Gives::Arithmetic),
        ROW(outer, outer(x, y), with_axis(x, 1) * y, "(m) (n)", Gives::Arithmetic),
        ROW(cross, cross(x, y, s[0]), cross_product(x, y, s[0]), "(b,3) (b,3) [-1] | (3) (2,3) [1] | (3,1) (3,2) [0]",
            Gives::Arithmetic, refuses_bool),
        ROW(kron, kron(x, y), kronecker_product(x, y), "(b,m) (n,2) | (2,2,1) (3) | () () | (2,2,1,b,1) (2,3,2,1,1)",
            Gives::Arithmetic),

        EINSUM("bij,bjk->bik", "bij,bjk->bik", "(b,m,k) (b,k,n)", Gives::Arithmetic, x, y),
        EINSUM("bij, cji -> cb", "bij,cji->cb", "(2,3,4) (2,4,3)", Gives::Arithmetic, x, y),
        EINSUM("bij,bji->jib", "bij,bji->jib", "(2,3,4) (1,4,1)", Gives::Arithmetic, x, y),
        EINSUM("i,ij,j", "i,ij,j->", "(m) (m,n) (n)", Gives::Arithmetic, x, y, z),
        EINSUM("ij,jk,k", "ij,jk,k->i", "(m,n) (n,k) (k)", Gives::Arithmetic, x, y, z),
        EINSUM("bij,ii,i->jb", "bij,ii,i->jb", "(2,m,4) (m,m) (m)", Gives::Arithmetic, x, y, z),
        EINSUM("ibii->ib", "ibii->ib", "(m,b,m,m)", Gives::Same, x),
        EINSUM("...j,j...->...", "abcj,jc->abc", "(3,2,3,4) (4,3)", Gives::Arithmetic, x, y),
        EINSUM("bij,ckl->kb", "bij,ckl->kb", "(2,3,2) (2,4,3)", Gives::Total, x, y),
        EINSUM("bij,bji->j", "bij,bji->j", "(2,3,4) (1,4,1)", Gives::Arithmetic, x, y),
        EINSUM("bij,i,ik->kjb", "bij,i,ik->kjb", "(2,3,4) (3) (3,3)", Gives::Arithmetic, x, y, z),
        EINSUM("ibji,jj->bi", "ibji,jj->bi", "(3,2,3,3) (3,3)", Gives::Arithmetic, x, y),
        EINSUM("...ij,...jk", "bij,bjk->bik", "(2,3,4) (2,4,3)", Gives::Arithmetic, x, y),
        EINSUM(",i->i", ",i->i", "() (3)", Gives::Arithmetic, x, y),
        EINSUM("caB", "caB->Bac", "(2,3,4)", Gives::Same, x),
        EINSUM("ii", "ii->", "(m,m)", Gives::Total, x),
        EINSUM("...i->i", "abi->i", "(2,3,4)", Gives::Total, x),
        EINSUM("i...j->j...", "ibj->jb", "(b,m,n)", Gives::Total, x),

    };
    return {std::begin(rows), std::end(rows)};
}

#undef EINSUM

} // namespace operations
