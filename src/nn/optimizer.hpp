// What all optimizers share: their parameters, the learning rate, and reading saved state.
#pragma once

#include "state.hpp"

namespace nabla::detail {

NABLA_LAZY void require_distinct(const List<Var>& parameters) {
    List<const Node*> nodes;
    for (const Var& parameter : parameters)
        if (const Node* const node = Access::node(parameter)) nodes.push_back(node);
    std::sort(nodes.begin(), nodes.end(), [](const Node* a, const Node* b) { return std::less<>()(a, b); });
    if (std::adjacent_find(nodes.begin(), nodes.end()) != nodes.end()) fail<Error>("a parameter is listed twice");
}

NABLA_LAZY TensorMap with_prefix(std::string_view prefix, const TensorMap& map) {
    TensorMap result;
    for (const auto& [name, value] : map) {
        const std::size_t length = prefix.size() + name.size();
        const Workspace<char> joined(static_cast<Index>(length));
        std::copy(name.begin(), name.end(), std::copy(prefix.begin(), prefix.end(), joined.data()));
        result.emplace({joined.data(), length}, value);
    }
    return result;
}

/// A setting of an optimizer as an entry of its state.
template <class T>
Tensor setting_tensor(T setting) {
    return Tensor::full({}, setting, dtype_of<T>());
}

/// Checks a saved state: `expect` each entry, then `finish`, and only then read them.
template <class = void>
class SavedState {
public:
    SavedState(const TensorMap& map, std::string_view prefix) {
        for (const auto& entry : map)
            if (entry.first.starts_with(prefix))
                entries_.emplace(std::string_view(entry.first).substr(prefix.size()), entry.second);
        prefix_ = prefix;
        expect("lr", {});
    }

    /// The extent of an entry's first axis, or 0.
    Index length(const char* name) const {
        const auto found = entries_.find(name);
        return found != entries_.end() && found->second.defined() && found->second.rank() > 0
                   ? shape_of(found->second)[0]
                   : 0;
    }

    void expect(const char* name, const Shape& shape) {
        expected_.emplace(name, {});
        const auto found = entries_.find(name);
        if (found == entries_.end() || !found->second.defined())
            mismatches_.add(Mismatches::Missing, prefix_.c_str(), name);
        else if (shape_of(found->second) != shape)
            mismatches_.add(Mismatches::Misshapen, prefix_.c_str(), name, " is ", shape_of(found->second), " for ",
                            shape);
    }

    /// Reads a setting at once, since it may decide which entries to expect. One that the state lacks stays as it is:
    /// version 0.1 saved none.
    template <class T>
    void read_setting(const char* name, T& setting) {
        const auto found = entries_.find(name);
        if (found == entries_.end()) return;
        expect(name, {});
        if (!found->second.defined() || found->second.rank() != 0) return; // `finish` reports it
        if constexpr (std::is_floating_point_v<T>) setting = floats(name).item();
        else if constexpr (std::is_same_v<T, bool>) setting = count(name) != 0;
        else setting = count(name);
    }

    /// Gives the learning rate.
    double finish() {
        for (const auto& entry : entries_)
            if (!expected_.contains(entry.first))
                mismatches_.add(Mismatches::Unexpected, prefix_.c_str(), entry.first.c_str());
        mismatches_.raise_if_any();
        return floats("lr").item();
    }

    const Tensor& floats(const char* name) const {
        const Tensor& entry = entries_.at(name);
        if (!is_float(body(entry).dtype))
            fail<DTypeError>(prefix_.c_str(), name, " is ", body(entry).dtype, ", not a float");
        return entry;
    }

    Index count(const char* name) const {
        const double value = entries_.at(name).item();
        if (!(value >= 0 && value < 0x1p63 && value == std::floor(value)))
            fail<Error>(prefix_.c_str(), name, " must be a whole number, and not negative");
        return static_cast<Index>(value);
    }

private:
    Text prefix_;
    TensorMap entries_; ///< without the prefix
    TensorMap expected_;
    Mismatches mismatches_;
};

/// How many arrays an ElementwiseOptimizer's method may keep beside a parameter.
template <class Method>
inline constexpr int array_count = std::extent_v<decltype(Method::arrays)>;

/// One step of such a method on one parameter. It writes through `value` and those `arrays` that are defined.
template <class Method>
NABLA_NOINLINE void update_elements(Method& method, const Tensor& value, const Tensor& gradient, const Tensor* arrays,
                                    double lr, Index step) {
    NABLA_ON_DEVICE((value), gpu::update_elements(method, value, gradient, arrays, lr, step));
    with_float_type(body(value).dtype, [&](auto type) {
        using T = decltype(type);
        T* pointers[to_size(array_count<Method>)];
        for (int j = 0; j < array_count<Method>; ++j) pointers[j] = or_null<T>(arrays[j]);
        method.update(elements<T>(value), elements<T>(gradient), pointers, shape_of(value).numel(), lr, step);
    });
}

namespace bases {

/// Tells the schedulers of an optimizer where that is, even after a move, and when it is gone. A copy has none.
class Scheduled {
public:
    /// What the optimizer and its schedulers share, as the elements of a Tensor, which counts its owners.
    struct Link {
        Scheduled* optimizer;
        double initial_lr; ///< before the first scheduler changed it
    };

    static Link& link_in(const Tensor& shared) { return *reinterpret_cast<Link*>(body(shared).data); }

    Scheduled() = default;
    Scheduled(const Scheduled&) {}
    Scheduled(Scheduled&& other) noexcept : link_(std::move(other.link_)) { announce(this); }
    Scheduled& operator=(const Scheduled&) { return *this; } // NOLINT(*-assign*)
    Scheduled& operator=(Scheduled&& other) noexcept {
        announce(nullptr);
        link_ = std::move(other.link_);
        announce(this);
        return *this;
    }
    ~Scheduled() { announce(nullptr); }

protected:
    Tensor link_; ///< undefined until a scheduler is made

private:
    void announce(Scheduled* place) const {
        if (link_.defined()) link_in(link_).optimizer = place;
    }
};

class Optimizer : public Scheduled {
public:
    [[nodiscard]] double lr() const { return lr_; }

    void set_lr(double lr) {
        const Call call("set_lr");
        refuse_in_trace("set_lr");
        require_rate(lr);
        lr_ = lr;
    }

    void zero_grad() {
        for (std::size_t i = 0; i < parameters_.size(); ++i) {
            prefetch_leaf(i);
            parameters_[i].zero_grad();
        }
    }

protected:
    template <class Rule>
    friend class Scheduler;

    /// The parameters are distinct F32 or F64 leaves.
    NABLA_LAZY Optimizer(const char* name, const List<Var>& parameters, double lr) : lr_(lr) {
        const Call call(name);
        require_rate(lr);
        if (parameters.empty()) fail<Error>("there are no parameters");
        for (std::size_t i = 0; i < parameters.size(); ++i) {
            const Node* const node = Access::node(parameters[i]);
            if (!node || !parameters[i].is_leaf())
                fail<Error>("parameter ", i, " is not a leaf; make it with Var::leaf");
            if (node->dtype != float_type(node->dtype))
                fail<DTypeError>("parameter ", i, " is ", node->dtype, ", not F32 or F64");
        }
        require_distinct(parameters);
        parameters_ = parameters;
    }

    static void require_rate(double lr) {
        if (!(lr >= 0 && detail::is_finite_number(lr)))
            fail<Error>("the learning rate must be finite and not negative");
    }

    Node& leaf(std::size_t i) const { return *Access::node(parameters_[i]); }

    /// Thousands of small parameters do not fit the caches, and a loop over them would wait for memory at each. So at
    /// parameter i it fetches the node that is two `lead`s ahead. Gives false if there is none, or no need.
    bool prefetch_leaf(std::size_t i) const {
        if (is_compact || parameters_.size() < 256 || i + 2 * lead >= parameters_.size()) return false;
        prefetch_line(&leaf(i + 2 * lead).value);
        return true;
    }
    static constexpr std::size_t lead = 8;

    List<Var> parameters_;
    double lr_;
};

/// An optimizer that updates each element by itself. Its `Method` has a name for each array that it keeps beside a
/// parameter in `arrays`, `has_array(j)` for those that its settings need, `momentum()`,
/// `update(parameters, gradients, arrays, count, lr, step)`, and `for_each_setting(function)`, which calls
/// `function(name, setting)`.
template <class Method>
class ElementwiseOptimizer : public Optimizer {
public:
    /// Updates the parameters that have a gradient: all of them or, if memory runs out, none.
    void step() {
        const Call call("step");
        refuse_in_trace("step");
        static_cast<void>(Team::most_workers()); // a bad NABLA_NUM_THREADS must not fail halfway
        for (std::size_t i = 0; i < states_.size(); ++i) {
            prefetch_tensors(i, false);
            prepare(leaf(i), states_[i]);
        }
        for (std::size_t i = 0; i < states_.size(); ++i) {
            prefetch_tensors(i, true);
            if (const Node& node = leaf(i); node.grad.defined())
                update_elements(method_, node.value, node.grad, states_[i].arrays, lr_, ++states_[i].steps);
        }
    }

    /// Adam's momentum is `beta1`.
    void set_momentum(double momentum) {
        const Call call("set_momentum");
        refuse_in_trace("set_momentum");
        Method method{method_.rates};
        method.momentum() = momentum;
        method.check();
        method_ = method;
    }

    /// The settings under their names, and for parameter i "state.i.step" and its arrays. Later steps do not change it.
    [[nodiscard]] TensorMap state_dict(std::string_view prefix = "") const {
        const Call call("state_dict");
        refuse_in_trace("state_dict");
        TensorMap map{{"lr", setting_tensor(lr_)}};
        Method(method_).for_each_setting(
            [&](const char* name, auto setting) { map.emplace(name, setting_tensor(setting)); });
        for (std::size_t i = 0; i < states_.size(); ++i) {
            map.emplace(key(i, "step").c_str(), Tensor::full({}, states_[i].steps, DType::I64));
            for (int j = 0; j < array_count<Method>; ++j) {
                if (!method_.has_array(j)) continue;
                const Tensor& array = states_[i].arrays[j];
                map.emplace(key(i, Method::arrays[j]).c_str(), array.defined() ? array : leaf(i).value.zeros_like());
            }
        }
        return with_prefix(prefix, map);
    }

    /// Takes all of a state, from the names that start with `prefix`, or none of it.
    void load_state_dict(const TensorMap& map, std::string_view prefix = "") {
        const Call call("load_state_dict");
        refuse_in_trace("load_state_dict");
        SavedState<> saved(map, prefix);
        Method method{method_.rates};
        method.for_each_setting([&](const char* name, auto& setting) { saved.read_setting(name, setting); });
        for (std::size_t i = 0; i < states_.size(); ++i) {
            saved.expect(key(i, "step").c_str(), {});
            for (int j = 0; j < array_count<Method>; ++j)
                if (method.has_array(j)) saved.expect(key(i, Method::arrays[j]).c_str(), leaf(i).shape);
        }
        const double lr = saved.finish();
        require_rate(lr);
        method.check();
        List<State> loaded;
        for (std::size_t i = 0; i < states_.size(); ++i) {
            loaded.push_back({saved.count(key(i, "step").c_str()), {}});
            for (int j = 0; j < array_count<Method>; ++j)
                if (method.has_array(j))
                    loaded.back().arrays[j] = storable_in(saved.floats(key(i, Method::arrays[j]).c_str()), leaf(i));
        }
        std::move(loaded.begin(), loaded.end(), states_.begin());
        method_ = method;
        lr_ = lr;
    }

protected:
    ElementwiseOptimizer(const char* name, const List<Var>& parameters, double lr, const Method& method)
        : Optimizer(name, parameters, lr), method_(method) {
        const Call call(name);
        method.check();
        states_.reserve(parameters.size());
        while (states_.size() < parameters.size()) states_.push_back({});
    }

private:
    struct State {
        Index steps = 0;
        Tensor arrays[to_size(array_count<Method>)];
    };

    static Message key(std::size_t parameter, const char* name) {
        return Message().add("state.", parameter, ".", name);
    }

    /// For the parameter that is one `lead` after i, fetches the first line of each header, and perhaps the elements.
    /// Those mostly stand right behind the header.
    void prefetch_tensors(std::size_t i, bool with_elements) const {
        if (!prefetch_leaf(i)) return;
        const Node& node = leaf(i + lead);
        if (!node.grad.defined()) return;
        if (with_elements) prefetch_block(&leaf(i + 2 * lead).shape, sizeof(Shape));
        const auto fetch = [&](const Tensor& x) {
            if (!x.defined()) return;
            prefetch_line(&body(x));
            if (with_elements) prefetch_block(&body(x) + 1, to_size(node.shape.numel() * size_of(node.dtype)));
        };
        fetch(node.value);
        for (const Tensor& array : states_[i + lead].arrays) fetch(array);
        if (!with_elements) return;
        fetch(node.grad);
        prefetch_line(&body(node.value).strides); // the count of the elements stands just before these
    }

    /// Makes all that the update writes private and contiguous, without changing a value.
    void prepare(Node& node, State& state) const {
        if (!node.grad.defined()) return;
        // A module may have converted its parameters since the optimizer was made.
        if (node.dtype != float_type(node.dtype))
            fail<DTypeError>("a parameter is now ", node.dtype, ", not F32 or F64");
        const AllocateFrom allocator(node.home);
        if (!is_writable(node.value) || !body(node.value).contiguous) node.value = copy_of(node.value, node.dtype);
        for (int j = 0; j < array_count<Method>; ++j) {
            if (!method_.has_array(j)) continue;
            Tensor& written = state.arrays[j];
            if (!written.defined()) written = node.value.zeros_like();
            if (device_of(written) != node.device) written = placed(written, node.device);
            if (!is_writable(written) || !body(written).contiguous || body(written).dtype != node.dtype)
                written = copy_of(written, node.dtype);
        }
    }

    Method method_;
    List<State> states_;
};

} // namespace bases
} // namespace nabla::detail
