// The matrix product kernels against plain loops. Most inputs are small whole numbers, so that every order of
// summation gives the same result and the comparison is exact.
#include "support.hpp"

namespace gemm_kernel {

using namespace nabla::detail;
using support::same_values;

enum class Layout { rows, columns, padded_rows, padded_columns, spread, reversed, repeated_row, repeated_column };
constexpr int layout_count = 8, result_layout_count = 4;

/// Its memory ends with its last element, so that a sanitizer sees any overrun, and has NaN in every gap.
template <class T>
struct Matrix {
    std::vector<T> memory;
    MatrixView<T> view;

    Matrix(Index rows, Index columns, Layout layout = Layout::rows) {
        const Index strides[layout_count][2] = {{columns, 1},         {1, rows},      {columns + 3, 1}, {1, rows + 70},
                                                {2 * columns + 1, 2}, {-columns, -1}, {0, 1},           {1, 0}};
        const auto [down, across] = strides[static_cast<int>(layout)];
        const Index span = rows * columns == 0 ? 0 : std::abs((rows - 1) * down + (columns - 1) * across) + 1;
        memory.assign(to_size(span), std::numeric_limits<T>::quiet_NaN());
        view = {memory.data() + (across < 0 && span > 0 ? span - 1 : 0), rows, columns, down, across};
    }

    template <class Draw>
    void fill(Draw draw) {
        for (Index i = 0; i < view.rows; ++i)
            for (Index j = 0; j < view.columns; ++j) view(i, j) = static_cast<T>(draw());
    }

    void fill_whole(std::minstd_rand& random) {
        fill([&] { return static_cast<int>(random() % 9) - 4; });
    }
};

template <class T>
void multiply_plainly(const Product<T>& product) {
    for (Index i = 0; i < product.c.rows; ++i) {
        for (Index j = 0; j < product.c.columns; ++j) {
            T sum = 0;
            for (Index k = 0; k < product.a.columns; ++k) sum += product.a(i, k) * product.b(k, j);
            product.c(i, j) = (product.accumulate ? product.c(i, j) : 0) + product.alpha * sum +
                              (product.column_bias ? product.column_bias[j] : 0) +
                              (product.row_bias ? product.row_bias[i] : 0);
        }
    }
}

struct Extents {
    Index rows, columns, depth;
};

/// The options are drawn at random; `special` is put into one element of each operand.
template <class T>
void check_product(std::minstd_rand& random, Extents size, Layout a_layout, Layout b_layout, Layout c_layout,
                   T special = 0) {
    Matrix<T> a(size.rows, size.depth, a_layout), b(size.depth, size.columns, b_layout), bias(1, size.columns);
    Matrix<T> c(size.rows, size.columns, c_layout), expected(size.rows, size.columns, c_layout), row_bias(size.rows, 1);
    for (Matrix<T>* input : {&a, &b, &bias, &row_bias}) input->fill_whole(random);
    if (special != 0) a.view(size.rows - 1, size.depth - 1) = b.view(0, size.columns - 1) = special;
    Product<T> product{a.view.as_const(), b.view.as_const(), c.view};
    const bool is_plain = random() % 2; // some methods serve no other products
    product.alpha = is_plain || random() % 2 ? T{1} : T{-0.5};
    product.accumulate = !is_plain && random() % 3 > 0;
    product.column_bias = random() % 2 ? bias.memory.data() : nullptr;
    product.row_bias = !is_plain && random() % 2 ? row_bias.memory.data() : nullptr;
    if (product.accumulate) c.fill_whole(random);
    std::copy(c.memory.begin(), c.memory.end(), expected.memory.begin());

    gemm(product);
    product.c = expected.view;
    multiply_plainly(product);
    INFO(size.rows, " x ", size.columns, " x ", size.depth, ", layouts ", a_layout, b_layout, c_layout);
    REQUIRE(same_values(c.memory, expected.memory));
}

Layout any_layout(std::minstd_rand& random, unsigned count = layout_count) { return Layout(random() % count); }

template <class T>
void check_plain_and_random_layouts(std::minstd_rand& random, Extents size, T special = 0) {
    for (const Layout a : {Layout::rows, Layout::columns})
        for (const Layout b : {Layout::rows, Layout::columns}) check_product(random, size, a, b, Layout::rows, special);
    check_product(random, size, any_layout(random), any_layout(random), any_layout(random, result_layout_count),
                  special);
}

TEST_CASE_TEMPLATE("gemm: every shape of tile", T, float, double) {
    std::minstd_rand random(1);
    for (Index rows = 0; rows <= 13; ++rows)
        for (Index columns = 0; columns <= 81; ++columns)
            check_plain_and_random_layouts<T>(random, {rows, columns, static_cast<Index>(random() % 20)});
}

TEST_CASE_TEMPLATE("gemm: every size of a b that fits in registers", T, float, double) {
    std::minstd_rand random(8);
    for (Index columns = 1; columns <= 9; ++columns)
        for (Index depth = 1; depth <= 9; ++depth)
            for (const Index rows : {1, 2, 5, 129}) check_plain_and_random_layouts<T>(random, {rows, columns, depth});
}

TEST_CASE_TEMPLATE("gemm: few rows or few columns", T, float, double) {
    std::minstd_rand random(9);
    for (Index rows = 1; rows <= 13; ++rows) check_plain_and_random_layouts<T>(random, {rows, 515 + rows, 200 + rows});
    for (const Index columns : {2, 12, 13}) check_plain_and_random_layouts<T>(random, {203, columns, 600});
    check_plain_and_random_layouts<T>(random, {70, 530, 70}); // several blocks of b for one packed `a`
    for (const Index columns : {70, 144}) check_plain_and_random_layouts<T>(random, {50, columns, 100}); // b in place
    for (const Index rows : {16, 17, 36, 37}) check_plain_and_random_layouts<T>(random, {rows, 1030 + rows, 70});
    // Rows of whole cache lines stay in place for more rows of `a`, in blocks of several depths.
    for (const Index rows : {1, 19, 129}) check_plain_and_random_layouts<T>(random, {rows, 1040, 100});
    for (const Index depth : {64, 65, 256}) check_plain_and_random_layouts<T>(random, {9, 16, depth}); // with no plan
    for (const Index columns : {17, 65, 66, 67, 68, 69, 129}) // the last few columns may become dot products
        for (const Index rows : {16, 67}) check_plain_and_random_layouts<T>(random, {rows, columns, 131});
    // Dot products, with every number of rows left over.
    for (Index rows = 1; rows <= 17; ++rows)
        for (const Index columns : {1, 2, 4}) check_plain_and_random_layouts<T>(random, {rows, columns, 70 + rows});
}

/// Has the width and the registers of another instruction set, and so its tiles.
template <class T, int Bytes, int Registers>
struct Simulated {
    using Element = T;
    static constexpr int width = Bytes / sizeof(T), registers = Registers;
    T lanes[to_size(width)];

    Simulated() = default;
    Simulated(T number) { std::fill_n(lanes, width, number); }

    [[gnu::noinline]] static Simulated load(const T* from, Index count = width) {
        Simulated result(0);
        std::copy_n(from, count, result.lanes);
        return result;
    }
    void store(T* to, Index count = width) const { std::copy_n(lanes, count, to); }

    [[gnu::noinline]] static Simulated fma(const Simulated& a, const Simulated& b, Simulated c) {
        for (int i = 0; i < width; ++i) c.lanes[i] += a.lanes[i] * b.lanes[i];
        return c;
    }
    Simulated fenced() const { return *this; }
    Simulated operator+(const Simulated& other) const { return fma(*this, 1, other); }
};

TEST_CASE_TEMPLATE("gemm: the tiles of AVX-512, on any machine", T, float, double) {
    std::minstd_rand random(10);
    for (const Index rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 49}) {
        for (Index columns = 1; columns <= (rows == 1 ? 260 : 130); columns += rows > 15 ? 5 : 1) {
            Matrix<T> a(rows, 3, any_layout(random)), b(3, columns), bias(1, columns), row_bias(rows, 1);
            Matrix<T> c(rows, columns, Layout::padded_rows);
            for (Matrix<T>* input : {&a, &b, &bias, &row_bias}) input->fill_whole(random);
            const bool accumulate = random() % 2;
            if (accumulate) c.fill_whole(random);
            Matrix<T> expected(rows, columns, Layout::padded_rows);
            std::copy(c.memory.begin(), c.memory.end(), expected.memory.begin());
            BlockProduct<T> product{a.view.as_const(), b.view.as_const(), c.view, 2, accumulate, bias.view.data};
            if (random() % 2) product.row_bias = row_bias.view.data;
            multiply_tiles(tile_kernels_of<Simulated<T, 64, 32>>(), untyped(product), not_packed);
            product.c = expected.view;
            multiply_plainly(product);
            REQUIRE(same_values(c.memory, expected.memory));
        }
    }
}

TEST_CASE_TEMPLATE("gemm: every combination of strides", T, float, double) {
    std::minstd_rand random(2);
    for (const Extents size : {Extents{1, 1, 70}, {1, 19, 33}, {19, 1, 33}, {3, 2, 0}, {5, 7, 1}, {14, 67, 66}})
        for (int a = 0; a < layout_count; ++a)
            for (int b = 0; b < layout_count; ++b)
                for (int c = 0; c < result_layout_count; ++c)
                    check_product<T>(random, size, Layout(a), Layout(b), Layout(c));
}

TEST_CASE_TEMPLATE("gemm: both sides of every threshold", T, float, double) {
    std::minstd_rand random(3);
    for (const Index edge : {16, 48, 64, 128, 256, 512, 1024, 2048, 4096}) {
        for (const Index extent : {edge, edge + 1}) {
            for (const Index few : {1, 4, 7, 12, 13}) {
                check_plain_and_random_layouts<T>(random, {extent, few, 17});
                check_plain_and_random_layouts<T>(random, {few, extent, 17});
                check_plain_and_random_layouts<T>(random, {few, 17, extent});
                check_plain_and_random_layouts<T>(random, {17, few, extent});
            }
        }
    }
    for (const Extents size : {Extents{101, 270, 530}, {1, 300, 2100}, {1100, 3, 300}, {7, 9, 70001}, {1, 1, 1100000}})
        check_plain_and_random_layouts<T>(random, size);
}

TEST_CASE_TEMPLATE("gemm: NaN and infinity reach their own rows and columns only", T, float, double) {
    std::minstd_rand random(4);
    for (const T special : {std::numeric_limits<T>::infinity(), std::numeric_limits<T>::quiet_NaN()})
        for (const Extents size : {Extents{3, 5, 7}, {1, 35, 37}, {35, 2, 37}, {23, 71, 101}})
            check_plain_and_random_layouts<T>(random, size, special);
}

TEST_CASE("gemm: long sums stay accurate") {
    constexpr Index depth = 20'000'000;
    const std::vector<float> ones(depth + 8, 1.0F);
    for (const float value : {1.0F, 0.1F}) {
        // A dot product, a matrix times a vector both ways, and tiles. Rows and columns overlap to save memory.
        for (const Extents size : {Extents{1, 1, depth}, {2, 1, depth}, {1, 2, depth}, {2, 9, depth}}) {
            Matrix<float> c(size.rows, size.columns);
            gemm<float>({{ones.data(), size.rows, depth, 1, 1}, {&value, depth, size.columns, 0, 0}, c.view});
            for (const float sum : c.memory) CHECK(sum == doctest::Approx(depth * value).epsilon(1e-5));
        }
    }
    const float tenth = 0.1F;
    Matrix<float> row(1, 65);
    gemm<float>({{&tenth, 1, 1'000'000, 0, 0}, {ones.data(), 1'000'000, 65, 1, 1}, row.view});
    for (const float sum : row.memory) CHECK(sum == doctest::Approx(100'000).epsilon(1e-5));
    float dot = 0;
    gemm<float>({{ones.data(), 1, depth, depth, 1}, {ones.data(), depth, 1, 1, 1}, {&dot, 1, 1, 1, 1}});
    CHECK(dot == 20'000'000.0F);
}

TEST_CASE_TEMPLATE("batched products: broadcast, reversed and adjoining items", T, float, double) {
    std::minstd_rand random(5);
    for (const Extents size :
         {Extents{3, 4, 5}, {9, 10, 11}, {1, 9, 20}, {9, 1, 20}, {2, 3, 0}, {20, 300, 30}, {2, 2, 40000}}) {
        const Index a_size = size.rows * size.depth, b_size = size.depth * size.columns;
        const Index c_size = size.rows * size.columns;
        Matrix<T> a(11, a_size), b(11, b_size), bias(1, size.columns);
        for (Matrix<T>* input : {&a, &b, &bias}) input->fill_whole(random);
        const Index steps[][2] = {{3, 1}, {0, 0}, {1, 0}, {0, 1}, {-3, -1}};
        for (const auto& a_step : steps) {
            for (const auto& b_step : steps) {
                Matrix<T> c(6, c_size), expected(6, c_size);
                const auto item = [&](Index i, Index j, Matrix<T>& result) {
                    const Index a_item = 5 + i * a_step[0] + j * a_step[1], b_item = 5 + i * b_step[0] + j * b_step[1];
                    return Product<T>{{a.view.data + a_item * a_size, size.rows, size.depth, size.depth, 1},
                                      {b.view.data + b_item * b_size, size.depth, size.columns, size.columns, 1},
                                      {&result.view(3 * i + j, 0), size.rows, size.columns, size.columns, 1},
                                      2,
                                      false,
                                      bias.view.data};
                };
                multiply_batched_as<T>(untyped(item(0, 0, c)), {2, 1, 3}, {a_step[0] * a_size, 7, a_step[1] * a_size},
                                       {b_step[0] * b_size, 7, b_step[1] * b_size});
                for (Index i = 0; i < 6; ++i) multiply_plainly(item(i / 3, i % 3, expected));
                REQUIRE(same_values(c.memory, expected.memory));
            }
        }
    }
    const Product<T> absent{{nullptr, 2, 2, 2, 1}, {nullptr, 2, 2, 2, 1}, {nullptr, 2, 2, 2, 1}};
    multiply_batched_as<T>(untyped(absent), {3, 0}, {0, 4}, {0, 0});
}

TEST_CASE_TEMPLATE("gemm: the same bits on any number of threads", T, float, double) {
    const support::Threads restore(1);
    std::minstd_rand random(6);
    const Extents sizes[] = {{203, 301, 600}, {1, 700, 900}, {901, 1, 700},   {10, 20, 50000}, {1, 1, 900000},
                             {7, 1001, 300},  {901, 4, 300}, {19, 1001, 300}, {50001, 3, 3},   {97, 2048, 200},
                             {905, 2, 300},   {906, 1, 700}, {203, 65, 230}};
    for (const Extents size : sizes) {
        for (const Layout b_layout : {Layout::rows, Layout::columns}) {
            Matrix<T> a(size.rows, size.depth), b(size.depth, size.columns, b_layout), bias(1, size.columns);
            for (Matrix<T>* input : {&a, &b, &bias})
                input->fill([&] { return std::generate_canonical<double, 24>(random); });
            std::vector<T> on_one_thread;
            for (const int threads : {1, 2, 3, 16}) {
                nabla::set_num_threads(threads);
                Matrix<T> c(size.rows, size.columns);
                gemm<T>({a.view.as_const(), b.view.as_const(), c.view, size.depth > 600 ? T(0.3) : 1, false,
                         bias.view.data});
                if (threads == 1) on_one_thread = c.memory;
                CHECK(same_values(c.memory, on_one_thread));
            }
        }
    }
}

/// A copy of a matrix in F16 or BF16, with the same strides; or the matrix itself for F32.
struct Factor {
    std::vector<std::uint16_t> memory;
    MatrixView<const Untyped> view;

    Factor(const Matrix<float>& from, nabla::DType dtype) : view(untyped(from.view.as_const())) {
        if (dtype == nabla::DType::F32) return;
        memory.resize(from.memory.size());
        for (std::size_t i = 0; i < memory.size(); ++i)
            memory[i] = dtype == nabla::DType::F16 ? Half(from.memory[i]).bits : BFloat16(from.memory[i]).bits;
        view.data = {memory.data() + (from.view.data - from.memory.data()), dtype};
    }
};

/// One factor or both are narrow.
void check_narrow_product(std::minstd_rand& random, Extents size, Layout a_layout, Layout b_layout) {
    const Layout c_layout = random() % 2 ? Layout::rows : any_layout(random, result_layout_count);
    Matrix<float> a(size.rows, size.depth, a_layout), b(size.depth, size.columns, b_layout), bias(1, size.columns);
    Matrix<float> c(size.rows, size.columns, c_layout), row_bias(size.rows, 1);
    for (Matrix<float>* input : {&a, &b, &c, &bias, &row_bias}) input->fill_whole(random);
    if (size.depth > 0 && random() % 4 == 0)
        a.view(size.rows - 1, size.depth / 2) = b.view(size.depth * 3 / 4, 0) = std::numeric_limits<float>::infinity();
    Product<float> product{a.view.as_const(), b.view.as_const(), c.view, random() % 2 ? 1 : -0.5F, random() % 3 == 0};
    if (random() % 2) product.column_bias = bias.memory.data();
    if (random() % 2) product.row_bias = row_bias.memory.data();
    const std::vector<float> before = c.memory;
    multiply_plainly(product);
    const std::vector<float> expected = c.memory;
    for (int mix = 1; mix <= 3; ++mix) {
        const auto dtype = [&](int bit) { return nabla::DType(mix & bit ? 2 + random() % 2 : 0); };
        const Factor left(a, dtype(1)), right(b, dtype(2));
        UntypedProduct narrow = untyped(product);
        narrow.a = left.view;
        narrow.b = right.view;
        std::copy(before.begin(), before.end(), c.memory.begin());
        multiply_as<float>(narrow);
        INFO(size.rows, " x ", size.columns, " x ", size.depth, ", layouts ", a_layout, b_layout, c_layout, ", ", mix);
        REQUIRE(same_values(c.memory, expected));
    }
}

TEST_CASE("gemm: F16 and BF16 factors") {
    std::minstd_rand random(11);
    const auto check = [&](Extents size) {
        for (const Layout a : {Layout::rows, Layout::columns})
            for (const Layout b : {Layout::rows, Layout::columns}) check_narrow_product(random, size, a, b);
        check_narrow_product(random, size, any_layout(random), any_layout(random));
    };
    const auto up_to = [&](unsigned most) { return static_cast<Index>(1 + random() % most); };
    for (Index depth = 0; depth <= 70; ++depth) check({up_to(6), up_to(40), depth});
    for (Index rows = 1; rows <= 30; rows += 1 + rows / 6) check({rows, 20 + up_to(30), 350 + rows});
    for (const Extents size : {Extents{70, 300, 40},
                               {33, 130, 800},
                               {70, 35, 600},
                               {1, 1100, 40},
                               {3, 4203, 27},
                               {3, 30, 4200},
                               {1, 1, 300000}})
        check(size);
    for (int a = 0; a < layout_count; ++a)
        for (int b = 0; b < layout_count; ++b) check_narrow_product(random, {9, 35, 33}, Layout(a), Layout(b));
    // F32 takes the same kernel for a large matrix.
    for (const Index rows : {1, 5})
        check_product<float>(random, {rows, 701, 403}, Layout::rows, Layout::columns, Layout::rows);
}

TEST_CASE("gemm: a small product needs little workspace") {
    std::minstd_rand random(7);
    std::vector<char> buffer(2048);
    nabla::Arena arena(buffer.data(), buffer.size());
    const nabla::Arena::Use use(arena);
    for (const Extents size : {Extents{6, 6, 6}, {1, 100, 16}, {100, 1, 16}})
        for (const Layout layout : {Layout::rows, Layout::columns})
            check_product<float>(random, size, layout, layout, Layout::rows);
}

} // namespace gemm_kernel
