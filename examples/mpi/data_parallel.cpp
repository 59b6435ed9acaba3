// Data-parallel training over MPI. Every process has the whole model and a shard of the samples. They add up their
// gradients before each step, so all take the step that one process would take on all the samples.
//
//     mpirun -n 3 data_parallel
#include "nablatensor.hpp"

#include <iostream>
#include <mpi.h>

using namespace nabla;

namespace {

constexpr int samples = 100;

/// Replaces each gradient by its sum over all processes.
void add_up_gradients(const List<Var>& parameters) {
    for (const Var& parameter : parameters) {
        Tensor sum = parameter.grad();
        parameter.zero_grad();
        MPI_Allreduce(MPI_IN_PLACE, sum.mutable_data<double>(), static_cast<int>(sum.numel()), MPI_DOUBLE, MPI_SUM,
                      MPI_COMM_WORLD);
        parameter.backward(sum);
    }
}

/// Dividing by the number of all samples makes the shards' losses add up to the mean, whatever their sizes.
Var loss_of(nn::Sequential& model, const Tensor& x, const Tensor& y) { return (model(x) - y).square().sum() / samples; }

nn::Sequential trained(const Tensor& x, const Tensor& y, bool is_shard) {
    Random random(1); // the same first weights in every process
    nn::Sequential model{nn::Linear(2, 16, random), nn::Tanh(), nn::Linear(16, 1, random)};
    model.f64();
    optim::SGD optimizer(model.parameters(), 0.05, 0.9);
    for (int step = 0; step < 200; ++step) {
        optimizer.zero_grad();
        loss_of(model, x, y).backward();
        if (is_shard) add_up_gradients(model.parameters());
        optimizer.step();
    }
    return model;
}

void run(int rank, int ranks) {
    const Tensor x = Random(0).normal({samples, 2}).f64();
    const Tensor y = x.narrow(1, 0, 1) * x.narrow(1, 1, 1).tanh();
    const Slice shard(samples * rank / ranks, samples * (rank + 1) / ranks);
    nn::Sequential together = trained(x[shard], y[shard], true);

    // The rest is a check: every process trains again, alone and on all the samples.
    nn::Sequential alone = trained(x, y, false);
    const List<Var> ours = together.parameters(), expected = alone.parameters();
    double difference = 0;
    for (std::size_t i = 0; i < ours.size(); ++i)
        difference = std::hypot(difference, (ours[i] - expected[i]).norm().item());
    const double loss = loss_of(together, x, y).item();
    std::cout << "rank " << rank << " of " << ranks << ": " << x[shard].size(0) << " samples, loss " << loss
              << ", weights within " << difference << " of a single process's\n"
              << std::flush;
    if (!(difference < 1e-12)) throw Error("the weights differ by more than rounding");
    if (!(loss < 0.1 * y.square().mean().item())) throw Error("the model has not learnt");
}

} // namespace

int main(int argc, char** argv) {
    int threading = 0, rank = 0, ranks = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading); // the library's workers never call MPI
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    try {
        run(rank, ranks);
    } catch (const std::exception& error) {
        std::cerr << "data_parallel: " << error.what() << '\n';
        MPI_Abort(MPI_COMM_WORLD, 1); // the others would wait for this process for ever
    }
    MPI_Finalize();
    return 0;
}
