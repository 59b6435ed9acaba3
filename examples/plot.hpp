// Just enough SVG for the examples' pictures.
#pragma once

#include "nablatensor.hpp"

#include <fstream>
#include <sstream>

namespace plot {

inline constexpr const char* blue = "#2563eb";
inline constexpr const char* orange = "#ea580c";
inline constexpr const char* grey = "#9ca3af";

inline void write_file(const std::string& path, const std::string& text) {
    std::ofstream file(path);
    if (!(file << text << std::flush)) throw nabla::IoError("cannot write " + path);
}

struct Range {
    double low, high;
};

/// A square with a title, and with the ends of its axes marked.
class Panel {
public:
    static constexpr int side = 240, margin = 36, width = side + 2 * margin;

    Panel(const std::string& title, Range x, Range y) : x_(x), y_(y) {
        text(side / 2, -12, "middle", title);
        text(0, side + 16, "start", x.low);
        text(side, side + 16, "end", x.high);
        text(-4, side, "end", y.low);
        text(-4, 10, "end", y.high);
    }

    Panel& points(const nabla::Tensor& xs, const nabla::Tensor& ys, const char* colour) {
        return path(xs, ys, colour, 5, 'M', "h0");
    }

    Panel& line(const nabla::Tensor& xs, const nabla::Tensor& ys, const char* colour) {
        return path(xs, ys, colour, 1.5, 'L', "");
    }

    /// Fills the panel with a matrix, row 0 at the top: white for 0, and the full colour for 1.
    Panel& shade(const nabla::Tensor& strengths, const char* colour) {
        constexpr int levels = 20;
        const auto rows = (strengths * levels).round().to_vector2d<int>();
        marks_ << "<svg width='" << side << "' height='" << side << "' viewBox='0 0 " << rows[0].size() << ' '
               << rows.size() << "' preserveAspectRatio='none' shape-rendering='crispEdges' fill='" << colour << "'>";
        for (int level = 1; level <= levels; ++level) {
            std::ostringstream runs;
            for (std::size_t row = 0; row < rows.size(); ++row)
                for (std::size_t start = 0, end = 0; start < rows[row].size(); start = end) {
                    while (end < rows[row].size() && rows[row][end] == rows[row][start]) ++end;
                    if (rows[row][start] == level) runs << 'M' << start << ' ' << row << 'H' << end << "v1H" << start;
                }
            if (runs.tellp() > 0) marks_ << "<path opacity='" << 1.0 * level / levels << "' d='" << runs.str() << "'/>";
        }
        marks_ << "</svg>\n";
        return *this;
    }

    std::string svg() const {
        std::ostringstream all;
        all << labels_.str() << "<svg width='" << side << "' height='" << side << "'>\n"
            << marks_.str() << "</svg><path d='M0 0H" << side << 'V' << side << "H0z' fill='none' stroke='#444'/>";
        return all.str();
    }

private:
    template <class Words>
    void text(int x, int y, const char* anchor, const Words& words) {
        labels_ << "<text x='" << x << "' y='" << y << "' text-anchor='" << anchor << "'>" << words << "</text>\n";
    }

    Panel& path(const nabla::Tensor& xs, const nabla::Tensor& ys, const char* colour, double thickness, char step,
                const char* after) {
        const auto pixel = [](double value, Range range) {
            return std::round(10 * side * (value - range.low) / (range.high - range.low)) / 10;
        };
        const std::vector<double> x = xs.to_vector<double>(), y = ys.to_vector<double>();
        marks_ << "<path fill='none' stroke-linecap='round' stroke='" << colour << "' stroke-width='" << thickness
               << "' d='";
        std::pair<double, double> previous;
        for (std::size_t i = 0; i < x.size(); ++i) {
            const std::pair point(pixel(x[i], x_), side - pixel(y.at(i), y_));
            if (i == 0 || point != previous)
                marks_ << (i == 0 ? 'M' : step) << point.first << ' ' << point.second << after;
            previous = point;
        }
        marks_ << "'/>\n";
        return *this;
    }

    Range x_, y_;
    std::ostringstream labels_, marks_;
};

/// Writes the panels side by side.
inline void save(const std::string& path, const std::vector<std::string>& panels) {
    std::ostringstream svg;
    svg << "<svg xmlns='http://www.w3.org/2000/svg' width='" << Panel::width * panels.size() << "' height='"
        << Panel::width
        << "' font-family='sans-serif' font-size='12'><rect width='100%' height='100%' fill='white'/>\n";
    for (std::size_t i = 0; i < panels.size(); ++i)
        svg << "<g transform='translate(" << Panel::width * i + Panel::margin << ' ' << Panel::margin << ")'>\n"
            << panels[i] << "</g>\n";
    write_file(path, svg.str() + "</svg>\n");
}

/// A panel of one loss for each step.
inline std::string losses(const std::vector<double>& values, double highest) {
    const auto steps = static_cast<double>(values.size());
    return Panel("loss, step by step", {0, steps}, {0, highest})
        .line(nabla::Tensor::arange(steps), nabla::Tensor::from(values), blue)
        .svg();
}

/// The centres of `n` by `n` cells as (n, n, 2): a pair (x, y) in each place of the matrix that `shade` draws.
inline nabla::Tensor grid(Range x, Range y, int n) {
    const nabla::Tensor across = (nabla::Tensor::arange(n) + 0.5) / n;
    const auto [xs, ys] = nabla::meshgrid(x.low + (x.high - x.low) * across, y.high - (y.high - y.low) * across);
    return nabla::stack({xs, ys}, -1);
}

} // namespace plot
