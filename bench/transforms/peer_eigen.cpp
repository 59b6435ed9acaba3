// Eigen has fixed sizes wherever they are small, and writes into results that it already has. A row-major matrix is
// seen as its column-major transpose.
#include "cases.hpp"

#include <Eigen/Dense>
#include <memory>
#include <unsupported/Eigen/AutoDiff>

namespace {

using namespace bench;

template <int Rows, int Columns = 1, class T = double>
using Matrix = Eigen::Matrix<T, Rows, Columns>;

template <int Count>
using Dual = Eigen::AutoDiffScalar<Matrix<Count>>;

/// `compute(y)` assigns to y, which keeps its memory from call to call.
template <class Result, class Compute>
Job job_of(Compute compute) {
    const auto y = std::make_shared<Result>();
    return {[=] { compute(*y); }, [=] { return compute(*y), Values(y->data(), y->data() + y->size()); }};
}

Job chain(const Case& row) {
    using Array = Eigen::ArrayXXf;
    const std::int64_t rows = row.sizes[0], columns = row.sizes[1];
    const Array a = Array::Map(uniform(rows * columns, 1).data(), columns, rows);
    const Array b = Array::Map(uniform(rows * columns, 2).data(), columns, rows);
    switch (row.work) {
    case Work::relu_chain: return job_of<Array>([=](Array& y) { y = (a * b + a).max(0.F); });
    case Work::axpy: return job_of<Array>([=](Array& y) { y = a * 2.5F + b; });
    case Work::polynomial: return job_of<Array>([=](Array& y) { y = ((a * 0.5F + 1.5F) * a - 2.F) * a + 0.25F; });
    case Work::rows_and_columns:
        return job_of<Array>([=](Array& y) {
            y.resize(columns, rows);
            for (std::int64_t i = 0; i < rows; ++i) y.col(i) = (a.col(i) - b.data()[i]) * b.col(0);
        });
    case Work::gate: return job_of<Array>([=](Array& y) { y = a.logistic() * b.tanh(); });
    case Work::gelu:
        return job_of<Array>(
            [=](Array& y) { y = 0.5F * a * (1.F + (0.7978845608F * (a + 0.044715F * a * a * a)).tanh()); });
    case Work::gaussian: return job_of<Array>([=](Array& y) { y = (-(a - b).square()).exp(); });
    default: return job_of<Array>([=](Array& y) { y.setConstant(1, 1, (a - b).square().sum()); });
    }
}

template <int Count>
Matrix<Count, 1, Dual<Count>> with_derivatives(const Matrix<Count>& x) {
    Matrix<Count, 1, Dual<Count>> duals;
    for (int i = 0; i < Count; ++i) duals[i] = Dual<Count>(x[i], Count, i);
    return duals;
}

template <class Model>
Job jacobian(const Case& row) {
    constexpr int count = Model::parameters;
    const std::int64_t residuals = row.sizes[0];
    const std::vector<double> t = uniform<double>(residuals, 1, 0, 4), y = uniform<double>(residuals, 2);
    const Matrix<count> parameters(uniform<double>(count, 3, 0.5, 2).data());
    return job_of<Matrix<count, Eigen::Dynamic>>([=](auto& result) {
        result.resize(count, residuals);
        const auto p = with_derivatives(parameters);
        for (std::size_t i = 0; i < t.size(); ++i)
            result.col(static_cast<Eigen::Index>(i)) =
                Model::template residual<Dual<count>>(p, t[i], y[i]).derivatives();
    });
}

template <int Inputs, int Units>
Job lstm_cell() {
    struct Cell {
        Matrix<4 * Units, Inputs, float> from_input;
        Matrix<4 * Units, Units, float> from_state;
        Matrix<4 * Units, 1, float> bias;
        Matrix<Inputs, 1, float> x{uniform(Inputs, 1).data()};
        Matrix<Units, 1, float> h{uniform(Units, 2).data()}, c{uniform(Units, 3).data()};
    };
    const auto cell = std::make_shared<Cell>();
    Initializer initializer;
    cell->from_input = Matrix<Inputs, 4 * Units, float>(initializer({4 * Units, Inputs}).data()).transpose();
    cell->from_state = Matrix<Units, 4 * Units, float>(initializer({4 * Units, Units}).data()).transpose();
    cell->bias = Matrix<4 * Units, 1, float>(initializer({4 * Units}).data());
    cell->bias += Matrix<4 * Units, 1, float>(initializer({4 * Units}).data());
    const auto run = [cell] {
        Matrix<4 * Units, 1, float> gates = cell->bias;
        gates.noalias() += cell->from_input * cell->x;
        gates.noalias() += cell->from_state * cell->h;
        const auto gate = [&](int i) { return gates.template segment<Units>(i * Units).array(); };
        cell->c = gate(1).logistic() * cell->c.array() + gate(0).logistic() * gate(2).tanh();
        cell->h = gate(3).logistic() * cell->c.array().tanh();
    };
    return {run, [=] { return run(), run(), Values(cell->h.data(), cell->h.data() + Units); }};
}

template <class Model>
Job kalman_step() {
    constexpr int n = Model::states, m = Model::measurements;
    const Matrix<n> state(uniform<double>(n, 1, 1, 2).data());
    const Matrix<m> measured(uniform<double>(m, 2, 1, 2).data());
    const Matrix<n, n> covariance = Matrix<n, n>::Identity();
    const auto split = [](const auto& duals, auto& values, auto& derivatives) {
        for (std::size_t i = 0; i < duals.size(); ++i) {
            values[static_cast<Eigen::Index>(i)] = duals[i].value();
            derivatives.row(static_cast<Eigen::Index>(i)) = duals[i].derivatives();
        }
    };
    return job_of<Matrix<n, n + 1>>([=](auto& result) {
        Matrix<n> predicted;
        Matrix<m> expected;
        Matrix<n, n> motion;
        Matrix<m, n> sensor;
        split(Model::template moved<Dual<n>>(with_derivatives(state)), predicted, motion);
        split(Model::template seen<Dual<n>>(with_derivatives(predicted)), expected, sensor);
        const Matrix<n, n> spread = motion * covariance * motion.transpose() + Matrix<n, n>::Identity() * motion_noise;
        const Matrix<n, m> shared = spread * sensor.transpose();
        const Matrix<n, m> gain = shared * (sensor * shared + Matrix<m, m>::Identity() * sensor_noise).inverse();
        result.col(0) = predicted + gain * (measured - expected);
        result.template rightCols<n>() = (spread - gain * shared.transpose()).transpose();
    });
}

Job prepare(const Case& row) {
    switch (row.work) {
    case Work::peak_jacobian: return jacobian<Peak>(row);
    case Work::wave_jacobian: return jacobian<Wave>(row);
    case Work::lstm_cell: return row.sizes[1] == 24 ? lstm_cell<8, 24>() : lstm_cell<10, 40>();
    case Work::car_filter: return kalman_step<Car>();
    case Work::aircraft_filter: return kalman_step<Aircraft>();
    case Work::per_sample: return {};
    default: return chain(row);
    }
}

} // namespace

int main() { return serve("Eigen " EIGEN_VERSION_STRING, cases(), prepare); }
