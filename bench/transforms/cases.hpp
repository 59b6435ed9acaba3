// What `compile`, `jacfwd` and `vmap` are for, on one thread. The formulas here serve both our Vars and Eigen's
// numbers.
#pragma once

#include "models.hpp"

#include <array>

namespace bench {

enum class Work : std::uint8_t {
    relu_chain, ///< the chains come first
    axpy,
    polynomial,
    rows_and_columns,
    gate,
    gelu,
    gaussian,
    squared_distance,
    peak_jacobian,
    wave_jacobian,
    lstm_cell,
    car_filter,
    aircraft_filter,
    per_sample,
};

struct Case : Row {
    Work work = Work::relu_chain;
    Sizes sizes; ///< of a chain's operands; the residuals; a cell's inputs and units; or the samples and the widths
};

/// The residual of a fit with six parameters: a decay, a peak and an offset.
struct Peak {
    static constexpr int parameters = 6;

    template <class Number, class Parameters, class Data>
    static Number residual(const Parameters& p, const Data& t, const Data& y) {
        const Number distance = (t - p[3]) * p[4];
        return p[0] * exp(-p[1] * t) + p[2] * exp(-distance * distance) + p[5] - y;
    }
};

/// The same with four: a damped wave.
struct Wave {
    static constexpr int parameters = 4;

    template <class Number, class Parameters, class Data>
    static Number residual(const Parameters& p, const Data& t, const Data& y) {
        return p[0] * exp(-p[1] * t) * sin(p[2] * t + p[3]) - y;
    }
};

// Models for an extended Kalman filter. A step predicts and then corrects, with an automatic Jacobian for each.
inline constexpr double time_step = 0.1, motion_noise = 0.01, sensor_noise = 0.1;

/// Its position, heading and speed are found from its range and bearing.
struct Car {
    static constexpr int states = 4, measurements = 2;

    template <class Number, class State>
    static std::array<Number, states> moved(const State& s) {
        return {s[0] + s[3] * cos(s[2]) * time_step, s[1] + s[3] * sin(s[2]) * time_step, s[2], s[3]};
    }
    template <class Number, class State>
    static std::array<Number, measurements> seen(const State& s) {
        return {sqrt(s[0] * s[0] + s[1] * s[1]), atan2(s[1], s[0])};
    }
};

/// The same in three dimensions, with an angle of climb and an elevation.
struct Aircraft {
    static constexpr int states = 6, measurements = 3;

    template <class Number, class State>
    static std::array<Number, states> moved(const State& s) {
        const Number over_ground = s[5] * cos(s[4]) * time_step;
        return {s[0] + over_ground * cos(s[3]),
                s[1] + over_ground * sin(s[3]),
                s[2] + s[5] * sin(s[4]) * time_step,
                s[3],
                s[4],
                s[5]};
    }
    template <class Number, class State>
    static std::array<Number, measurements> seen(const State& s) {
        const Number ground_squared = s[0] * s[0] + s[1] * s[1], ground = sqrt(ground_squared);
        return {sqrt(ground_squared + s[2] * s[2]), atan2(s[1], s[0]), atan2(s[2], ground)};
    }
};

inline std::vector<Case> cases() {
    std::vector<Case> rows;
    const std::pair<const char*, Work> chains[] = {
        {"relu(a * b + a)", Work::relu_chain}, {"a * 2.5 + b", Work::axpy},
        {"a cubic", Work::polynomial},         {"(a - column) * row", Work::rows_and_columns},
        {"sigmoid(a) * tanh(b)", Work::gate},  {"GELU spelled with tanh", Work::gelu},
        {"exp(-(a - b)^2)", Work::gaussian},   {"sum((a - b)^2)", Work::squared_distance}};
    for (const auto& [name, work] : chains) {
        for (const Sizes& sizes : {Sizes{32, 64}, Sizes{400, 250}, Sizes{2048, 4096}}) {
            rows.push_back({{std::string("chains: ") + name + ", " + to_text(sizes)}, work, sizes});
            if (work == Work::squared_distance) rows.back().tolerance = 1e-2; // Eigen adds up in order
        }
    }
    rows.push_back({{"Jacobians: 2000 residuals by 6, F64", 1, true}, Work::peak_jacobian, {2000}});
    rows.push_back({{"Jacobians: 500 residuals by 4, F64", 1, true}, Work::wave_jacobian, {500}});
    rows.push_back({{"tiny steps: LSTM cell of 24 units"}, Work::lstm_cell, {8, 24}});
    rows.push_back({{"tiny steps: LSTM cell of 40 units"}, Work::lstm_cell, {10, 40}});
    rows.push_back({{"tiny steps: Kalman, 4 states, F64", 1, true}, Work::car_filter, {}});
    rows.push_back({{"tiny steps: Kalman, 6 states, F64", 1, true}, Work::aircraft_filter, {}});
    rows.push_back({{"per-sample gradients: 128 of an MLP 20-64-10"}, Work::per_sample, {128, 20, 64, 10}});
    rows.push_back({{"per-sample gradients: 64 of an MLP 64-128-128-10"}, Work::per_sample, {64, 64, 128, 128, 10}});
    return rows;
}

} // namespace bench
