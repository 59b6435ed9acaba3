// A chain of layers of any types.
#pragma once

#include "../ops/operators.hpp"
#include "function_layer.hpp"

namespace nabla {
namespace detail {

template <class L, class = void>
inline constexpr bool has_forward = false;
template <class L>
inline constexpr bool has_forward<L, std::void_t<decltype(std::declval<L&>().forward(std::declval<Var>()))>> = true;

/// While it lives, errors on this thread begin with the position of the layer that is running, as in
/// "Sequential layer 2: ", or "Sequential layer 2.0: " for the first layer of a Sequential inside that one.
class LayerSite : Pinned {
public:
    std::size_t position = 0;

    LayerSite() : innermost_(current, this), describing_(describe_place, write) {}

private:
    static inline NABLA_THREAD_LOCAL const LayerSite* current = nullptr;

    static void write(Message& message) { current->write_path(message).add(": "); }

    Message& write_path(Message& message) const {
        if (outer_) outer_->write_path(message);
        return message.add(outer_ ? "." : "Sequential layer ", position);
    }

    const LayerSite* outer_ = current;
    Override<const LayerSite*> innermost_;
    Override<void (*)(Message&)> describing_;
};

namespace bases {

/// Owns a layer of any type that maps one Var to another.
class AnyLayer {
public:
    template <class L>
    static AnyLayer of(L layer) {
        static_assert(std::is_base_of_v<nn::Module, L> || !std::is_convertible_v<L&, const nn::Module&>,
                      "std::ref would hide the layer's parameters; pass the layer itself, since a copy shares them");
        if constexpr (std::is_base_of_v<nn::Module, L>) return {new L(std::move(layer)), &kind_of<L>()};
        else return of(FunctionLayer<L>(std::move(layer)));
    }

    AnyLayer(const AnyLayer& other) : module_(other.kind_->copy(*other.module_)), kind_(other.kind_) {}
    AnyLayer(AnyLayer&& other) noexcept : module_(std::exchange(other.module_, nullptr)), kind_(other.kind_) {}
    AnyLayer& operator=(const AnyLayer&) = delete;
    ~AnyLayer() { delete module_; }

    [[nodiscard]] Var forward(Var x) const {
        note_module(*module_);
        return kind_->call(*module_, std::move(x));
    }
    [[nodiscard]] Var operator()(Var x) const { return forward(std::move(x)); }

    nn::Module& module() const { return *module_; }

    template <class L>
    bool holds() const {
        return kind_->type == &type_mark<L>;
    }

private:
    /// Its address tells types apart without RTTI, and is the same in files with different flags.
    template <class L>
    static inline char type_mark = 0;

    /// What differs from type to type.
    struct Kind {
        Var (*call)(nn::Module&, Var&&);
        nn::Module* (*copy)(const nn::Module&);
        const char* type;
    };

    template <class L>
    static const Kind& kind_of() {
        static constexpr Kind kind{call<L>, copy<L>, &type_mark<L>};
        return kind;
    }

    template <class L>
    static Var call(nn::Module& module, Var&& x) {
        if constexpr (has_forward<L>) return static_cast<L&>(module).forward(std::move(x));
        else return static_cast<L&>(module)(std::move(x));
    }

    template <class L>
    static nn::Module* copy([[maybe_unused]] const nn::Module& module) {
        if constexpr (std::is_copy_constructible_v<L>) return new L(static_cast<const L&>(module));
        else fail<Error>("Sequential: one of the layers can be moved but not copied");
    }

    AnyLayer(nn::Module* module, const Kind* kind) : module_(module), kind_(kind) {}

    nn::Module* module_;
    const Kind* kind_;
};

} // namespace bases
} // namespace detail

namespace nn {

/// Applies its layers in turn, and names them "0", "1" and so on. A layer is a Module with `forward` or `operator()`,
/// or a function that captures no layer or parameter.
/// Prefer braces: between parentheses, compilers differ in which layer draws its weights first.
class Sequential : public detail::Layer<Sequential> {
public:
    Sequential() = default;

    template <class First, class... Rest,
              detail::Require<(sizeof...(Rest) > 0) || !std::is_same_v<First, Sequential>> = 0,
              detail::Require<std::disjunction_v<std::is_base_of<Module, First>, std::is_invocable<First&, Var>>> = 0,
              detail::Require<!detail::is_array<First>> = 0> // `x(indices)` is no layer
    Sequential(First first, Rest... rest) {
        layers_.reserve(1 + sizeof...(Rest));
        push_back(std::move(first));
        (push_back(std::move(rest)), ...);
    }

    template <class L>
    void push_back(L layer) {
        detail::note_change(static_cast<const Module*>(this));
        layers_.push_back(detail::bases::AnyLayer::of(std::move(layer)));
    }

    [[nodiscard]] Var forward(Var x) const {
        detail::note_module(*this);
        detail::LayerSite site;
        for (const auto& layer : layers_) {
            x = layer(std::move(x));
            ++site.position;
        }
        return x;
    }

    [[nodiscard]] std::size_t size() const { return layers_.size(); }
    [[nodiscard]] bool empty() const { return layers_.empty(); }

    /// One layer, to call.
    const detail::bases::AnyLayer& operator[](Integer position) const& {
        const auto count = static_cast<detail::Index>(size());
        if (position < -count || position >= count)
            detail::fail<ShapeError>("Sequential: layer ", position.value, " is out of range for ", count, " layers");
        return layers_[detail::to_size(position < 0 ? position + count : position.value)];
    }
    void operator[](Integer) const&& = delete;

    /// One layer as its own type, as in `model.at<nn::Linear>(0).weight`, or as a Module.
    template <class L = Module>
    const L& at(Integer position) const& {
        if constexpr (!std::is_same_v<L, Module>) {
            if (!(*this)[position].template holds<L>())
                detail::fail<Error>("Sequential: layer ", position.value, " has another type");
        }
        return static_cast<const L&>((*this)[position].module());
    }
    template <class L = Module>
    L& at(Integer position) & {
        return const_cast<L&>(std::as_const(*this).template at<L>(position));
    }
    template <class L = Module>
    void at(Integer) const&& = delete;

    void name_members(Members& add) {
        for (std::size_t i = 0; i < size(); ++i) add(detail::Numeral(i), layers_[i].module());
    }

private:
    List<detail::bases::AnyLayer> layers_;
};

/// `x + branch(x)` (He, Zhang, Ren and Sun, "Deep residual learning for image recognition", 2016). It takes what a
/// Sequential takes, or one Sequential, and its layers have the names that they would have there.
class Residual : public detail::Layer<Residual> {
public:
    Sequential branch;

    template <class First, class... Rest,
              detail::Require<(sizeof...(Rest) > 0) || !std::is_same_v<First, Residual>> = 0>
    explicit Residual(First first, Rest... rest) : branch(std::move(first), std::move(rest)...) {}

    NABLA_LAZY [[nodiscard]] Var forward(const Var& x) const {
        Var change = branch.forward(x);
        const detail::Call call("Residual", x, change);
        if (change.shape() != x.shape()) detail::fail<ShapeError>("the branch must keep the shape of its input");
        return std::move(change) + x;
    }

    void name_members(Members& add) { branch.members(add); }
};

} // namespace nn
} // namespace nabla
