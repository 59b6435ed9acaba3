// Aligns two scans of one shape. The polar decomposition gives the best rotation between matched points (Kabsch, 1976),
// and matching each point with its nearest neighbour, again and again, finds the matches (Besl and McKay, 1992).
//
//     point_clouds [FOLDER]    writes FOLDER/point_clouds.svg
#include "nablatensor.hpp"
#include "plot.hpp"

#include <iostream>

using namespace nabla;

namespace {

/// Points are rows, so the rotation multiplies from the right.
struct Motion {
    Tensor rotation, shift;
    Tensor operator()(const Tensor& points) const { return points.matmul(rotation) + shift; }
};

/// The rigid motion that brings each point closest to the target in the same row.
Motion best_motion(const Tensor& points, const Tensor& targets) {
    const Tensor from = points.mean(0), to = targets.mean(0);
    auto [rotation, stretch] = (points - from).transpose().matmul(targets - to).polar();
    if (rotation.det() < 0) { // That is a mirror image. Undoing it costs least along the direction of least stretch.
        const Tensor normal = stretch.eigh().vectors(Slice(), 0);
        rotation -= 2 * outer(rotation.matmul(normal), normal);
    }
    return {rotation, to - from.matmul(rotation)};
}

/// For each point, the target that is nearest.
Tensor nearest(const Tensor& points, const Tensor& targets) { return targets[cdist(points, targets).argmin(1)]; }

/// The root of the mean square of the distances between rows.
double distance(const Tensor& a, const Tensor& b) { return (a - b).square().sum(1).mean().sqrt().item(); }

/// Points that are strewn along the sides of a nabla, which is bent out of its plane.
Tensor bent_nabla(Random& random) {
    const Tensor corners = tensor({{-0.9, 0.7}, {0.9, 0.7}, {0.0, -0.9}, {-0.9, 0.7}});
    const Tensor side = random.randint(0, 3, {150}), along = random.uniform({150, 1});
    const Tensor flat = lerp(corners[side], corners[side + 1], along);
    return concat({flat, 0.5 * (3 * flat.sum(1, true)).sin()}, 1);
}

/// The rotation about `axis`, by its length in radians, is the exponential of the cross product with it.
Tensor rotation_about(const Tensor& axis) { return cross(axis, Tensor::eye(3)).matrix_exp(); }

std::string draw(const std::string& title, const Tensor& scan, const Tensor& targets) {
    return plot::Panel(title, {-1.5, 1.5}, {-1.5, 1.5})
        .points(targets(Slice(), 0), targets(Slice(), 1), plot::blue)
        .points(scan(Slice(), 0), scan(Slice(), 1), plot::orange)
        .svg();
}

} // namespace

int main(int argc, char** argv) try {
    Random random(0);
    const Tensor targets = bent_nabla(random);
    const Motion hidden{rotation_about(tensor({0.3, -0.2, 0.6})), tensor({0.3, 0.2, 0.0})};
    const Tensor noise = 0.005 * random.normal(targets.shape());
    const Tensor order = random.permutation(targets.size(0));
    const Tensor scan = hidden(targets + noise)[order];

    // Without the order, the matches must be guessed.
    std::vector<Tensor> rounds{scan};
    do rounds.push_back(best_motion(scan, nearest(rounds.back(), targets))(scan));
    while (rounds.size() < 200 && distance(rounds.back(), rounds.end()[-2]) > 0);
    const double error = distance(rounds.back(), targets[order]);
    std::cout << "after " << rounds.size() - 1 << " rounds the points are " << error << " from their places\n";

    if (argc > 1)
        plot::save(std::string(argv[1]) + "/point_clouds.svg",
                   {draw("two scans, from above", scan, targets), draw("after 3 rounds", rounds.at(3), targets),
                    draw("aligned", rounds.back(), targets)});
    if (error > 0.01) throw Error("the scans are not aligned");
    const Tensor mirrored = targets * tensor({1, 1, -1});
    if (std::abs(best_motion(mirrored, targets).rotation.det() - 1) > 1e-5) throw Error("the motion is no rotation");
    return 0;
} catch (const std::exception& error) {
    std::cerr << "point_clouds: " << error.what() << '\n';
    return 1;
}
