// Var: a Tensor together with its place on the tape.
#pragma once

#include "../tensor/creation.hpp"
#include "lifetime.hpp"

namespace nabla {
namespace detail {

inline NABLA_THREAD_LOCAL bool is_in_custom_rule = false;
inline NABLA_THREAD_LOCAL bool is_initializing = true; ///< false under nn::NoInit

/// Hears which leaves this thread makes and computes with, even under NoGrad, and which mode its modules are in when
/// they ask. See nn/function_layer.hpp.
class LeafObserver : Pinned {
public:
    static inline NABLA_THREAD_LOCAL LeafObserver* current = nullptr;

    virtual void made(const Node& leaf) = 0;
    virtual void used(const Node& leaf) = 0;
    virtual void asked_mode(bool is_training) = 0;

protected:
    ~LeafObserver() = default;
};

NABLA_COLD inline Tensor& traced_value_of_leaf(Node& leaf, const Var* handle) {
    if (handle && Surroundings::current()) Surroundings::current()->uses_handle(*handle);
    Tensor* const stand_in = Tracer::current->stand_in_for(leaf);
    return stand_in ? *stand_in : leaf.value;
}

/// The one door to a leaf's value. Under `compile` it gives a placeholder, so that each call reads the leaf afresh.
NABLA_NOINLINE inline Tensor& value_of_leaf(Node& leaf, const Var* handle = nullptr) {
    return Tracer::current ? traced_value_of_leaf(leaf, handle) : leaf.value;
}

/// The same for writing. `vmap` refuses it for a leaf that all samples share.
NABLA_NOINLINE inline Tensor& leaf_to_write(Node& leaf) {
    Surroundings* const around = Surroundings::current();
    return around ? around->leaf_to_write(leaf) : leaf.value;
}

/// Where `+=` and `set` allocate. A trace that is being made must not get memory that belongs with the leaf.
inline Arena* home_to_write(const Node& leaf) { return Surroundings::current() ? current_arena : leaf.home; }

/// The Var is about to get another value, and a trace may have captured the old one through it.
NABLA_INLINE void note_assignment(const Var& target, const Var* source = nullptr) {
    if (const TraceWatch* const watch = TraceWatch::installed.load()) watch->assigns(target, source);
}

} // namespace detail

/// A look at one node of a graph. It keeps the graph behind that node alive.
class GradFn {
public:
    GradFn() = default;
    GradFn(const GradFn& other) : GradFn(other.node_) {}
    GradFn& operator=(const GradFn& other) { // NOLINT(*-assign*)
        GradFn copy(other);
        std::swap(node_, copy.node_);
        return *this;
    }
    ~GradFn() {
        if (node_) detail::release(node_);
    }

    /// Whether an operation made the value. Leaves and constants have no gradient function.
    explicit operator bool() const { return node_ && !node_->is_leaf(); }

    /// The operation's name, or "leaf" or "constant".
    std::string_view name() const { return node_ && node_->requires_grad ? node_->name : "constant"; }

    /// What `Var::named` set, or "".
    std::string_view label() const {
        return node_ && node_->label.defined() ? detail::elements<char>(node_->label) : "";
    }

    /// One for each tensor that the operation took.
    List<GradFn> parents() const {
        List<GradFn> result;
        if (node_)
            for (const detail::Edge& edge : *node_)
                if (edge.kind == detail::Edge::Kind::Input) result.push_back(GradFn(edge.node));
        return result;
    }

    friend bool operator==(const GradFn& a, const GradFn& b) { return a.node_ == b.node_; }
    friend bool operator!=(const GradFn& a, const GradFn& b) { return !(a == b); }

private:
    friend class Var;
    friend struct detail::Access;
    explicit GradFn(detail::Node* node) : node_(node) {
        if (node_) node_->references += 1;
    }

    detail::Node* node_ = nullptr;
};

class Var : public detail::Operations<Var> {
public:
    /// An undefined Var.
    Var() = default;

    /// A constant. This costs nothing, so a Tensor may stand wherever a Var is expected.
    Var(Tensor value) : value_(std::move(value)) {}

    Var(const Var& other) : value_(other.value_), node_(other.node_) {
        if (node_) detail::add_handle(node_);
    }
    Var(Var&& other) noexcept : value_(std::move(other.value_)), node_(std::exchange(other.node_, nullptr)) {}
    Var& operator=(const Var& other) & { return *this = Var(other); } // NOLINT(*-assign*)
    NABLA_NOINLINE Var& operator=(Var&& other) & noexcept {
        detail::note_assignment(*this, &other);
        Var previous(std::move(other));
        std::swap(value_, previous.value_);
        std::swap(node_, previous.node_);
        return *this;
    }
    ~Var() {
        if (node_) node_->release_handle(node_);
    }

    /// A start of graphs, whose value all its handles share. Only floats can require a gradient.
    [[nodiscard]] static Var leaf(Tensor value, Flag requires_grad = true) {
        const detail::Call call("leaf", value);
        const detail::Body& x = detail::body(value);
        if (requires_grad && !detail::is_float(x.dtype))
            detail::fail<DTypeError>("only floats can require a gradient, not ", x.dtype, "; convert it with f32()");
        detail::Node* const node = detail::new_node(value);
        node->requires_grad = requires_grad;
        node->home = detail::owner_of(value).block.arena();
        node->may_borrow = !detail::is_initializing;
        node->value = std::move(value);
        Var result(Tensor(), node);
        if (detail::LeafObserver::current) detail::LeafObserver::current->made(*node);
        if (detail::Tracer::current) detail::Tracer::current->made_leaf(*node);
        return result;
    }

    [[nodiscard]] static Var constant(Tensor value) { return leaf(std::move(value), false); }
    [[nodiscard]] static Var zeros(const Shape& shape, Flag requires_grad = true, DType dtype = DType::F32);
    [[nodiscard]] static Var ones(const Shape& shape, Flag requires_grad = true, DType dtype = DType::F32);

    /// Labels this Var's node, and returns a handle to it.
    Var named(std::string_view label) const {
        const detail::Call call("named", *this);
        Var result = node_ ? *this : constant(value_);
        const detail::AllocateFrom allocator(result.node_->block.arena());
        result.node_->label = detail::copy_text(label);
        return result;
    }

    [[nodiscard]] bool defined() const { return value_.defined() || is_leaf_with_value(); }
    [[nodiscard]] bool requires_grad() const { return node_ && node_->requires_grad; }
    [[nodiscard]] bool is_leaf() const { return !node_ || node_->is_leaf(); }
    [[nodiscard]] GradFn grad_fn() const { return GradFn(node_); }

    [[nodiscard]] Tensor value() const {
        const detail::Call call("value", *this);
        return current();
    }

    /// The same value, cut off from the graph.
    [[nodiscard]] Var detach() const {
        const detail::Call call("detach", *this);
        return current();
    }

    /// Undefined until `backward` has reached this Var, and after `zero_grad`.
    [[nodiscard]] Tensor grad() const { return stored_gradient("grad"); }
    [[nodiscard]] bool has_grad() const { return stored_gradient("has_grad").defined(); }

    void zero_grad() const {
        if (detail::Tracer::current) detail::refuse_in_trace("zero_grad", &value_);
        if (!node_) return;
        const detail::Locked locked(node_->lock);
        node_->grad.close();
    }

    /// Gives a leaf a new value of its shape, for every handle to it. Graphs already recorded keep the old one.
    NABLA_LAZY void set_value(const Tensor& value);

    /// Adds the gradient of this Var, which has one element, to every leaf behind it and every Var still held.
    /// It frees the values that the graph saved as it goes, so another pass is an Error, unless `retain_graph` is true.
    NABLA_LAZY void backward(Flag retain_graph = false) const;
    /// The same for any shape: the gradient of `sum(*this * seed)`.
    NABLA_LAZY void backward(const Tensor& seed, Flag retain_graph = false) const;

    /// Replaces the gradient rule of the operation that made this Var. See `custom_op`.
    template <class Function>
    void set_grad_fn(Function rule) const;

    /// These write a leaf, for every handle to it; one that requires a gradient only under NoGrad. On a result,
    /// `w -= x` is `w = w - x`. It is an Error if that would change the shape, or cut `w` off from its graph.
    template <class Other>
    detail::For<Var&, Var, Other> operator+=(const Other& other) &;
    template <class Other>
    detail::For<Var&, Var, Other> operator-=(const Other& other) &;
    template <class Other>
    detail::For<Var&, Var, Other> operator*=(const Other& other) &;
    template <class Other>
    detail::For<Var&, Var, Other> operator/=(const Other& other) &;

    /// As Tensor's, by the same rules: it writes a leaf, and on a result it is recorded.
    NABLA_LAZY void set(const detail::Subscripts& subscripts, Var values) &;
    NABLA_LAZY void set(const detail::Subscripts& subscripts, Scalar value) &;

    // A part such as `x[0]` is a value of its own, so writing to it would leave `x` as it was.
    void operator=(detail::To_write_part_of_a_tensor_call_set) const&& = delete; // NOLINT(*-assign*)
    void operator+=(detail::To_write_part_of_a_tensor_call_set) const&& = delete;
    void operator-=(detail::To_write_part_of_a_tensor_call_set) const&& = delete;
    void operator*=(detail::To_write_part_of_a_tensor_call_set) const&& = delete;
    void operator/=(detail::To_write_part_of_a_tensor_call_set) const&& = delete;

private:
    friend struct detail::Access;

    /// Takes over one handle to `node`.
    Var(Tensor value, detail::Node* node) : value_(std::move(value)), node_(node) {}

    Tensor stored_gradient(const char* call) const {
        if (detail::Tracer::current) detail::refuse_in_trace(call, &value_);
        if (!node_) return {};
        const detail::Locked locked(node_->lock);
        return node_->grad;
    }

    /// A trace must also hear of an undefined Var, such as a bias that is left out and may be added later.
    NABLA_NOINLINE bool is_leaf_with_value() const {
        if (node_) return current().defined();
        if (detail::Surroundings* const around = detail::Surroundings::current()) around->uses_handle(*this);
        return false;
    }

    /// A handle to a leaf has no value of its own, and so follows `set_value`.
    const Tensor& current() const { return value_.defined() || !node_ ? value_ : detail::value_of_leaf(*node_, this); }

    Tensor value_;
    detail::Node* node_ = nullptr;
};

inline Var Var::zeros(const Shape& shape, Flag requires_grad, DType dtype) {
    return leaf(Tensor::zeros(shape, dtype), requires_grad);
}

inline Var Var::ones(const Shape& shape, Flag requires_grad, DType dtype) {
    return leaf(Tensor::ones(shape, dtype), requires_grad);
}

namespace detail {

/// Gives `target`, the value of a leaf or buffer, the elements of `source`, which has its shape, dtype and device. They
/// are written in place if nobody else sees the old ones, so that a pointer from `data()` stays valid. It cannot fail.
NABLA_LAZY void assign(Tensor& target, Tensor source) {
    if (target.defined() && device_of(target).is_cpu() && body(target).contiguous && body(source).contiguous &&
        !body(source).is_placeholder && is_writable(target))
        std::copy_n(elements<char>(source), shape_of(source).numel() * size_of(body(source).dtype),
                    elements<char>(target));
    else target = std::move(source);
}

} // namespace detail

template <class>
void Var::set_value(const Tensor& value) {
    const detail::Call call("set_value", *this, value);
    if (!is_leaf()) detail::fail<Error>("only a leaf can be given a value, and this Var comes from ", node_->name);
    if (detail::shape_of(value) != detail::shape_of(*this)) detail::fail<ShapeError>("a leaf keeps its shape");
    Var target = node_ ? *this : constant(value_);
    Tensor& stored = detail::leaf_to_write(*target.node_);
    detail::assign(stored, detail::storable_in(value, *target.node_));
    if (!node_) detail::note_assignment(*this);
    target.value_.close();
    *this = std::move(target);
}

} // namespace nabla
