// Memory runs out at every allocation of training, linear algebra, loading and saving.
#include "shortage.hpp"

#include <filesystem>
#include <fstream>

namespace soak {

namespace fs = std::filesystem;

// Training

/// A model and its optimizer, after some steps.
template <class Optimizer>
struct Training : Trial {
    Network model;
    List<Var> parameters = model.parameters();
    Optimizer optimizer = make_optimizer();
    Var held_loss; ///< while it lives, the graph shares the parameters' buffers

    explicit Training(int steps) {
        for (int done = 0; done < steps; ++done) step([this] { return cheap_loss(); });
    }

    Optimizer make_optimizer() const {
        if constexpr (std::is_same_v<Optimizer, optim::SGD>) return Optimizer(parameters, 0.1, 0.9, 0.1, 0.01);
        else if constexpr (std::is_same_v<Optimizer, optim::LBFGS>) return Optimizer(parameters, 1, 2, {}, 0, 0, 2);
        else return Optimizer(parameters, 0.1);
    }

    /// It leaves most parameters without a gradient, which keeps the sweeps of the optimizers short.
    Var cheap_loss() const {
        return (model.head.weight.sum(1) * model.head.bias - model.norm.weight.sum()).square().sum();
    }

    template <class Loss>
    void step(const Loss& loss) {
        if constexpr (std::is_same_v<Optimizer, optim::LBFGS>) {
            optimizer.step(loss);
        } else {
            optimizer.zero_grad();
            loss().backward();
            optim::clip_grad_norm(parameters, 0.1);
            optimizer.step();
        }
    }

    Snapshot state() const override { return Snapshot::of(parameters, optimizer.state_dict()); }
};

/// Forward, backward, clipping and the update, tried again as docs/training.md says.
template <class Optimizer>
struct WholeStep : Training<Optimizer> {
    using Training<Optimizer>::Training;
    TensorMap streams = this->model.random_state();
    TensorMap statistics = this->model.norm.state_dict();

    void run() override {
        this->step([this] { return this->model.loss(0); });
    }
    Snapshot state() const override {
        Snapshot snapshot = Snapshot::of(this->optimizer.state_dict());
        for (const Var& parameter : this->parameters) snapshot.add(parameter.value());
        return snapshot;
    }
    void rewind() override {
        this->model.load_random_state(streams);
        this->model.norm.load_state_dict(statistics);
    }
    Snapshot result() const override {
        return Snapshot::of(this->parameters, this->model.state_dict(), this->model.random_state());
    }
};

/// `step()` alone, which must keep the gradients too. If `is_shared`, it may overwrite nothing.
template <class Optimizer>
struct Update : Training<Optimizer> {
    TensorMap saved;

    Update(int steps, bool is_shared) : Training<Optimizer>(steps) {
        this->held_loss = this->cheap_loss();
        this->held_loss.backward(true);
        if (is_shared) saved = this->optimizer.state_dict();
        else this->held_loss = Var();
    }
    void run() override {
        if constexpr (std::is_same_v<Optimizer, optim::LBFGS>) this->step([this] { return this->cheap_loss(); });
        else this->optimizer.step();
    }
    Snapshot result() const override { return Snapshot::of(saved, this->held_loss); }
};

template <class Optimizer>
struct LoadOptimizer : Training<Optimizer> {
    TensorMap saved;

    explicit LoadOptimizer(TensorMap map) : Training<Optimizer>(0), saved(std::move(map)) {}
    void run() override { this->optimizer.load_state_dict(saved, "optimizer."); }
};

template <class Optimizer>
void sweep_optimizer(const std::string& name) {
    // An LBFGS step is several of the others, so the quick run has only one.
    const bool is_long = std::is_same_v<Optimizer, optim::LBFGS>;
    sweep<Update<Optimizer>>(name + ", first update", 0, false);
    if (!is_quick || !is_long) sweep<Update<Optimizer>>(name + ", first update of shared values", 0, true);
    if (!is_quick || !is_long) sweep<Update<Optimizer>>(name + ", later update", 2, true);
    sweep<LoadOptimizer<Optimizer>>(name + ", loading", Update<Optimizer>(2, false).optimizer.state_dict("optimizer."));
    if (is_quick) return;
    for (const int steps : {0, 2}) sweep<WholeStep<Optimizer>>(text(name, ", step ", steps), steps);
}

TEST_CASE("optimizers") {
    sweep_optimizer<optim::SGD>("SGD");
    sweep_optimizer<optim::Adam>("Adam");
    sweep_optimizer<optim::AdamW>("AdamW");
    sweep_optimizer<optim::RMSprop>("RMSprop");
    sweep_optimizer<optim::LBFGS>("LBFGS");
}

/// An optimizer's first scheduler, or with `loads` the state of a later one.
struct Scheduling : Training<optim::SGD> {
    std::optional<optim::OneCycleLR> scheduler;
    TensorMap saved;

    explicit Scheduling(bool loads) : Training(0) {
        if (!loads) return;
        saved = scheduler.emplace(optimizer, 0.5, 10).state_dict();
        scheduler->step();
    }
    void run() override {
        if (saved.empty() || !scheduler) scheduler.emplace(optimizer, 0.5, 10);
        else scheduler->load_state_dict(saved);
    }
    Snapshot state() const override {
        return Snapshot::of(optimizer.state_dict(), scheduler ? scheduler->state_dict() : TensorMap());
    }
};

TEST_CASE("a scheduler") {
    for (const bool loads : {false, true}) sweep<Scheduling>("OneCycleLR", loads);
}

TEST_CASE("a training step") { sweep<WholeStep<optim::SGD>>("SGD", 0); }

/// One call on a model, which must keep all of it: buffers, streams and gradients too.
struct ModelCall : Trial {
    using Function = void (*)(ModelCall&);
    Network model;
    Var loss;
    List<Tensor> held;
    TensorMap map;
    Function function;

    ModelCall(Function prepare, Function call) : function(call) { prepare(*this); }
    void run() override { function(*this); }
    Snapshot state() const override {
        return Snapshot::of(model.parameters(), model.state_dict(), model.random_state(), loss, held, map);
    }
};

TEST_CASE("calls that change a model") {
    const auto nothing = [](ModelCall&) {};
    const auto with_gradients = [](ModelCall& c) {
        (c.loss = (c.model.head.weight.sum(1) * c.model.head.bias + c.model.norm.bias.sum()).sum()).backward(true);
        c.held = {c.model.head.weight.grad(), c.model.norm.bias.grad()};
    };
    const auto with_other_values = [](ModelCall& c) {
        for (const auto& [name, value] : c.model.state_dict()) c.map[name] = value.f64() + 1;
    };
    sweep<ModelCall>(
        "backward onto gradients", +with_gradients, +[](ModelCall& c) { c.loss.backward(true); });
    sweep<ModelCall>(
        "clip", +with_gradients, +[](ModelCall& c) { optim::clip_grad_norm(c.model.parameters(), 0.1); });
    sweep<ModelCall>(
        "f64", +with_gradients, +[](ModelCall& c) { c.model.f64(); });
    sweep<ModelCall>(
        "load_state_dict", +with_other_values, +[](ModelCall& c) { c.model.load_state_dict(c.map); });
    sweep<ModelCall>(
        "BatchNorm2d", +nothing, +[](ModelCall& c) {
            c.loss = c.model.norm(Tensor::ones({2, 2, 1, 3}));
        });
    sweep<ModelCall>(
        "Dropout", +nothing, +[](ModelCall& c) { c.loss = c.model.dropout(Var::ones({9})); });
    if (is_quick) return;
    sweep<ModelCall>(
        "clone", +nothing, +[](ModelCall& c) { c.map = nn::clone(c.model).state_dict(); });
    sweep<ModelCall>(
        "backward through all layers", +[](ModelCall& c) { (c.loss = c.model.loss(0)).backward(true); },
        +[](ModelCall& c) { c.loss.backward(true); });
}

/// One call on a cache, of which a view is alive.
struct CacheCall : Trial {
    using Function = void (*)(nn::KVCache&, const Tensor&);
    nn::KVCache cache{8};
    Tensor tokens = Random(0).normal({2, 3, 4}), held;
    Function function;

    CacheCall(bool is_empty, Function call) : function(call) {
        if (!is_empty) held = cache.append(tokens, -tokens).keys;
    }
    void run() override { function(cache, tokens); }
    Snapshot state() const override { return Snapshot::of(cache.keys(), cache.values(), held); }
};

TEST_CASE("a KVCache") {
    for (const bool is_empty : {true, false})
        sweep<CacheCall>(
            "append", is_empty, +[](nn::KVCache& cache, const Tensor& x) { cache.append(x, x); });
    sweep<CacheCall>(
        "truncate", false, +[](nn::KVCache& cache, const Tensor&) { cache.truncate(1); });
    sweep<CacheCall>(
        "copy", false, +[](nn::KVCache& cache, const Tensor&) { cache = nn::KVCache(cache); });
}

// Compiled functions

/// A call that traces, a later one, or one after the weights have changed. Each writes to a leaf.
struct CompiledCall : Trial {
    Var w = Var::leaf(Random(1).normal({20, 20})), total = Var::constant(Tensor::zeros({20})), y;
    std::function<Var(const Var&)> function = compile([this](const Var& x) {
        const Var hidden = x.matmul(w.cumsum(0)).tanh().cumsum(1);
        total.set_value(total.value() + hidden.value().sum(0));
        return hidden.transpose();
    });
    Tensor input = Random(2).normal({3, 20});
    bool records;

    CompiledCall(bool is_recorded, int calls) : records(is_recorded) {
        for (int done = 0; done < calls; ++done) call();
        if (calls > 1) w.set_value(w.value() * 2);
    }
    void call() {
        std::optional<NoGrad> inference;
        if (!records) inference.emplace();
        y = function(input);
    }
    void run() override { call(); }
    Snapshot state() const override { return Snapshot::of(w, total, y); }
};

TEST_CASE("a compiled function") {
    for (const bool records : {false, true})
        for (const int calls : {0, 1, 4})
            if (!is_quick || (!records && calls == 0))
                sweep<CompiledCall>(text("compile, after ", calls, " calls"), records, calls);
}

// Operations

using Operation = List<Var> (*)(const Var&);

/// An operation and its gradient.
struct Differentiation : Trial {
    Var x;
    Operation operation;
    List<Var> outputs;

    Differentiation(const Tensor& input, Operation function) : x(Var::leaf(input.clone())), operation(function) {}

    void run() override {
        List<Var> results = operation(x);
        Var total = results[0].sin().sum();
        for (std::size_t i = 1; i < results.size(); ++i) total += results[i].sin().sum();
        total.backward();
        outputs = std::move(results);
    }
    Snapshot state() const override { return Snapshot::of(x, outputs); }
};

struct Decomposition {
    const char* name;
    bool takes_any_shape;
    Operation operation;
};

template <class Factors>
List<Var> first_two(const Factors& factors) {
    const auto& [first, second] = factors;
    return {first, second};
}

const Decomposition decompositions[] = {
    {"cholesky", false, [](const Var& a) -> List<Var> { return {a.try_cholesky().value()}; }},
    {"lu", true,
     [](const Var& a) -> List<Var> {
         const Lu lu = a.lu();
         return {lu.l, lu.u * 0.01};
     }},
    {"qr", true, [](const Var& a) { return first_two(a.qr()); }},
    {"eigh", false, [](const Var& a) { return first_two((a * 0.01).eigh()); }},
    {"svd", true,
     [](const Var& a) -> List<Var> {
         const Svd svd = a.svd();
         return {svd.u, svd.s * 0.01, svd.v};
     }},
    {"solve", false, [](const Var& a) -> List<Var> { return {a.try_solve(a.tanh()).value()}; }},
    {"inv", false, [](const Var& a) -> List<Var> { return {a.try_inv().value()}; }},
    {"det", false,
     [](const Var& a) -> List<Var> {
         return {det(a / a.max()), a.slogdet().logabsdet * 0.001};
     }},
    {"cholesky_solve", false, [](const Var& a) -> List<Var> { return {a.cholesky_solve(a.tanh())}; }},
    {"lstsq", true, [](const Var& a) -> List<Var> { return {a.lstsq(a.narrow(-1, 0, 2))}; }},
    {"pinv", true, [](const Var& a) -> List<Var> { return {a.pinv()}; }},
};

void sweep_decompositions(const Tensor& a) {
    for (const auto& [name, takes_any_shape, operation] : decompositions)
        if (takes_any_shape || a.shape()[-1] == a.shape()[-2])
            sweep<Differentiation>(text(name, " of ", a.shape(), " ", a.dtype()), a, operation);
}

TEST_CASE("small decompositions") {
    sweep_decompositions(definite({3, 3}));
    sweep_decompositions(definite({4, 2, 2}, F32));
}

TEST_CASE("decompositions on every path" * doctest::skip(is_quick)) {
    const Threads threads(3);
    for (const Shape& shape : {Shape{12, 12}, {20, 9}, {9, 20}, {2, 26, 26}, {9, 5, 3}, {300, 4, 4}})
        sweep_decompositions(definite(shape));
    sweep_decompositions(definite({100, 100}, F32)); // several blocks of each kind
    const Tensor scales = (Tensor::arange(0, 12, F64) * -1).exp();
    sweep_decompositions(definite({12, 12}) * scales * scales.unsqueeze(1));
    const Operation of_any_rank = [](const Var& a) -> List<Var> { return {det(a), a.pinv(), a.svdvals()}; };
    sweep<Differentiation>("a singular matrix", Tensor::ones({9, 9}), of_any_rank);
}

TEST_CASE("other operations" * doctest::skip(is_quick)) {
    const Operation operations[] = {
        [](const Var& x) -> List<Var> {
            return {x.sort(1).values, x.cumsum(0), x.variance(1), x.product(0)};
        },
        [](const Var& x) -> List<Var> {
            return {concat({x, x}, 1).take(tensor({1, 7, 1}), 1), x.pad(0, 1, 2)};
        },
        [](const Var& x) -> List<Var> {
            return {einsum("ij,kj->ik", x, x).softmax(), nn::layer_norm(x)};
        },
        [](const Var& x) -> List<Var> { return {x.reshape(1, 1, 4, 4).max_pool2d(2, 2)}; },
        [](const Var& x) -> List<Var> { return grad(x.matmul(x).tanh().sum(), {x}, true); },
        [](const Var& x) -> List<Var> { return {checkpoint([x](const Var& y) { return (x * y).tanh(); }, x.sin())}; },
        [](const Var& x) -> List<Var> { return {compile([x](const Var& y) { return (x * y).tanh(); })(x.sin())}; },
        [](const Var& x) -> List<Var> { return {vmap([&](const Var& row) { return x.matmul(row).tanh(); })(x)}; },
        [](const Var& x) -> List<Var> {
            Random random(0);
            const nn::LSTM lstm(4, 2, random);
            return {nn::Sequential{nn::Linear(2, 2, random), nn::ReLU()}(lstm(x).output)};
        },
    };
    for (const Operation& operation : operations)
        sweep<Differentiation>(text("operation ", &operation - operations), Random(3).uniform({4, 4}), operation);
}

// Files

std::string contents(const fs::path& path) { return text(std::ifstream(path, std::ios::binary).rdbuf()); }

template <class Function>
struct Load : Trial {
    Function function;
    decltype(function()) loaded;

    explicit Load(const Function& load) : function(load) {}
    void run() override { loaded = function(); }
    Snapshot state() const override { return Snapshot::of(loaded); }
};

template <class Function>
void sweep_load(const std::string& name, const Function& function) {
    sweep<Load<Function>>(name, function);
}

/// A `try_` loader raises a MemoryError too, and so must not return one.
template <class T>
T loaded(const Result<T>& result) {
    if (!result) throw std::logic_error(result.error());
    return result.value();
}

#define SWEEP_LOADER(load, file)                                                                                       \
    {                                                                                                                  \
        const std::string path = "tests/data/" file, bytes = contents(path);                                           \
        sweep_load(#load " of " file, [&] { return load(path); });                                                     \
        sweep_load(#load " of " file " in memory", [&] { return load(bytes.data(), bytes.size()); });                  \
        sweep_load("try_" #load " of " file, [&] { return loaded(try_##load(path)); });                                \
        sweep_load("try_" #load " of " file " in memory",                                                              \
                   [&] { return loaded(try_##load(bytes.data(), bytes.size())); });                                    \
    }

TEST_CASE("loaders") {
    SWEEP_LOADER(load_npy, "version2.npy")
    SWEEP_LOADER(load_npz, "stored.npz")
    SWEEP_LOADER(load_safetensors, "types.safetensors")
    SWEEP_LOADER(load_safetensors_metadata, "ours_0.1.0.safetensors")
    const std::string unaligned = " " + contents("tests/data/types.safetensors");
    sweep_load("view_safetensors", [&] { return view_safetensors(&unaligned[1], unaligned.size() - 1); });
    sweep_load("try_view_safetensors",
               [&] { return loaded(try_view_safetensors(&unaligned[1], unaligned.size() - 1)); });
    sweep_load("load_npz, compressed", [] { return load_npz("tests/data/compressed.npz")["zeros"][0]; });
    sweep_load("load_npz, with strings", [] { return load_npz("tests/data/mixed.npz"); });
    sweep_load("load_safetensors, in shards", [] { return load_safetensors("tests/data/shards.index.json"); });
    const std::string table = "Gr\xf6\xdf"
                              "e;\"a \"\"b\"\"\";kind\n1,5;2;dog\n3;4;cat\n";
    sweep_load("load_csv", [&] {
        return loaded(try_load_csv(table.data(), table.size(), CsvOptions().columns({1, 0}).labels("Kind"))).values;
    });
    if (is_quick) return;
    SWEEP_LOADER(load_npz, "compressed.npz")
    SWEEP_LOADER(load_npz, "types.npz")
}

/// Its state is all that the folder holds.
struct Save : Trial {
    using Function = void (*)(const std::string& path, const TensorMap&);
    fs::path folder = fs::temp_directory_path() / text("nabla-soak-", getpid());
    std::string path = folder / "saved";
    // Views, which a saver has to copy.
    TensorMap tensors{{"a", Random(0).normal({3, 2}).transpose()}, {"b", Tensor::arange(0, 5, I64).flip(0)}};
    Function function;

    Save(bool replaces, Function save) : function(save) {
        fs::create_directory(folder);
        if (replaces) std::ofstream(path) << "the old file";
    }
    ~Save() override { fs::remove_all(folder); }

    void run() override { function(path, tensors); }
    Snapshot state() const override {
        Snapshot snapshot;
        for (const auto& file : fs::directory_iterator(folder))
            snapshot.add(Snapshot::of(file.path().string(), contents(file)));
        return snapshot;
    }
};

TEST_CASE("savers") {
    for (const bool replaces : {false, true}) {
        sweep<Save>(
            "save_npy", replaces, +[](const std::string& to, const TensorMap& x) { save_npy(to, x["a"]); });
        sweep<Save>(
            "save_npz", replaces, +[](const std::string& to, const TensorMap& x) { save_npz(to, x); });
        sweep<Save>(
            "save_csv", replaces, +[](const std::string& to, const TensorMap& x) {
                save_csv(to, x["a"], {"x", "y", "z"});
            });
        sweep<Save>(
            "save_safetensors", replaces, +[](const std::string& to, const TensorMap& x) {
                save_safetensors(to, x, {{"format", "pt"}});
            });
    }
}

TEST_CASE("the number of failed calls") { MESSAGE(Sweep::failures, " calls ran out of memory"); }

} // namespace soak
