// How a module names what it holds. Nothing is stored: the module is asked afresh each time, so it can be moved or
// copied, and its members replaced, without leaving a pointer behind.
#pragma once

#include "quantized_parameter.hpp"

namespace nabla {

namespace nn {
class Module;
}

namespace detail {

/// A parameter that is quantized gives way to three members of that role, one for each `tensor` behind its `var`.
enum class Role : std::uint8_t { Parameter, Buffer, RandomState, Module, Quantized };

/// One member of a module, with the way to it from the root. It lives on the stack, for the length of a visit.
struct Member {
    const Member* parent;
    std::string_view name; ///< the root's is the user's prefix
    Role role;
    nn::Module* module;
    Var* var;
    Tensor* tensor; ///< instead of `var`, for a buffer that copies do not share
    bool is_quantizable = false;

    /// Such as "layer1.0.weight".
    NABLA_NOINLINE Text path() const {
        const std::size_t length = write_path(nullptr);
        const Workspace<char> text(static_cast<Index>(length));
        write_path(text.data());
        return std::string_view(text.data(), length);
    }

private:
    /// Gives the length. With null, it writes nothing.
    std::size_t write_path(char* text) const {
        std::size_t length = parent ? parent->write_path(text) : 0;
        if (parent && parent->parent) {
            if (text) text[length] = '.';
            ++length;
        }
        if (text) std::copy(name.begin(), name.end(), text + length);
        return length + name.size();
    }
};

struct MemberVisitor {
    const void* closure;
    void (*run)(const void*, const Member&);
    bool only_tensors; ///< it hears of no Var, and of a Tensor even if that is undefined
    void operator()(const Member& member) const { run(closure, member); }
};

/// A number as a name.
class Numeral {
public:
    explicit Numeral(std::size_t number)
        : length_(to_size(std::to_chars(digits_, digits_ + sizeof digits_, number).ptr - digits_)) {}
    operator std::string_view() const { return {digits_, length_}; }

private:
    char digits_[20] = {};
    std::size_t length_;
};

} // namespace detail

namespace nn {

/// What `Module::members` is given. Each call names one member, and returns this object for the next.
class Members {
public:
    /// A module inside this one.
    Members& operator()(std::string_view name, Module& module);

    /// A parameter, which is a leaf. An undefined Var is left out.
    Members& operator()(std::string_view name, Var& parameter) {
        return leaf(name, detail::Role::Parameter, parameter);
    }

    /// A matrix that `Module::quantize` is to round. The module may use it only as the weights of `nn::linear`.
    Members& quantizable(std::string_view name, Var& weight) {
        return leaf(name, detail::Role::Parameter, weight, true);
    }

    /// A vector, List or array of members, which are called "name.0", "name.1" and so on.
    template <class Items, class = decltype(std::begin(std::declval<Items&>())),
              detail::Require<!std::is_base_of_v<Module, Items>> = 0>
    Members& operator()(std::string_view name, Items& items) {
        const detail::Member group{&parent_, name, detail::Role::Module, nullptr, nullptr, nullptr};
        Members inner(group, visitor_);
        std::size_t position = 0;
        for (auto& item : items) inner(detail::Numeral(position++), item);
        return *this;
    }

    /// An optional or a pointer, which is left out if it is empty.
    template <class Holder, class = decltype(*std::declval<Holder&>()), detail::Require<!std::is_array_v<Holder>> = 0>
    Members& operator()(std::string_view name, Holder& holder) {
        return holder ? (*this)(name, *holder) : *this;
    }

    /// State that is saved but not trained. As a `Var::constant`, it can be changed by `set_value` in every copy.
    Members& buffer(std::string_view name, Var& state) { return leaf(name, detail::Role::Buffer, state); }
    Members& buffer(std::string_view name, Tensor& state) {
        if (state.defined() || visitor_.only_tensors)
            visitor_({&parent_, name, detail::Role::Buffer, nullptr, nullptr, &state});
        return *this;
    }

    /// The same, but saved by `random_state()` and not by `state_dict()`.
    Members& random_state(std::string_view name, Var& state) { return leaf(name, detail::Role::RandomState, state); }

private:
    friend class Module;

    Members(const detail::Member& parent, detail::MemberVisitor visitor) : parent_(parent), visitor_(visitor) {}

    NABLA_NOINLINE Members& leaf(std::string_view name, detail::Role role, Var& var, bool is_quantizable = false) {
        if (visitor_.only_tensors) return *this;
        const detail::Member member{&parent_, name, role, nullptr, &var, nullptr, is_quantizable};
        if (detail::QuantizedParameter* const parameter = detail::quantized_parameter(var))
            parameter->name_parts(member, visitor_);
        if (!var.defined()) return *this;
        if (!detail::Access::node(var) || !var.is_leaf())
            detail::fail<Error>("the member ", member.path().c_str(), " is not a leaf; make it with ",
                                role == detail::Role::Parameter ? "Var::leaf" : "Var::constant");
        detail::Access::node(var)->is_member.store(true);
        visitor_(member);
        return *this;
    }

    const detail::Member& parent_;
    detail::MemberVisitor visitor_;
};

} // namespace nn
} // namespace nabla
