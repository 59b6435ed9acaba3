// The base of layers and models.
#pragma once

#include "state.hpp"

namespace nabla {
namespace detail {

/// While it is set, it hears of each module that this thread copies. See function_layer.hpp.
inline NABLA_THREAD_LOCAL void (*on_module_copy)(const nn::Module& original) = nullptr;

/// The live modules of the user's own classes. While there is none, a trace knows that no other Tensor is a buffer than
/// those of the layers that it calls.
inline Atomic<int> user_modules{0};

/// Marks the constructor of our own layers.
struct BuiltIn {};

NABLA_LAZY void refuse_if_stateful(const nn::Module& module);

template <class Function>
void for_each_tensor_buffer(const nn::Module& module, const Function& function);

/// Tells a trace that its function calls this module, and with `mode` that it asks for that.
NABLA_NOINLINE inline void note_module(const nn::Module& module, const bool* mode = nullptr) {
    if (Surroundings* const around = Surroundings::current()) around->uses_module(module, mode);
}

} // namespace detail

namespace nn {

template <class Model>
[[nodiscard]] Model clone(const Model& model);

/// What `load_state_dict` does with names that the module does not have.
enum class ExtraNames : std::uint8_t { Refuse, Allow };

/// Derive from it, hold layers and parameters as members, and name them in `members`.
///
/// A copy shares the parameters and buffers of the original, as a copied Var does, and has its own training mode.
/// `nn::clone` shares nothing.
class Module {
public:
    Module() { detail::user_modules += 1; }
    explicit Module(detail::BuiltIn) : is_users_(false) {}
    NABLA_NOINLINE Module(const Module& other) : is_training_(other.is_training_), is_users_(other.is_users_) {
        if (is_users_) detail::user_modules += 1;
        if (detail::on_module_copy) detail::on_module_copy(other);
        detail::note_module(other, &other.is_training_);
    }
    Module& operator=(const Module& other) { // NOLINT(*-assign*)
        detail::note_module(other, &other.is_training_);
        detail::note_change(this);
        is_training_ = other.is_training_;
        return *this;
    }
    NABLA_NOINLINE virtual ~Module() {
        if (is_users_) detail::user_modules -= 1;
        detail::note_change(this);
    }

    /// Names every member that holds state, as in `add("fc1", fc1)("fc2", fc2);`.
    virtual void members(Members& add) = 0;

    /// In the order of `members`. A tied parameter comes once, and a quantized one not at all.
    NABLA_LAZY [[nodiscard]] List<Var> parameters() const {
        List<Var> result;
        for_each_parameter([&](const detail::Member& member) { result.push_back(*member.var); });
        return result;
    }

    NABLA_LAZY [[nodiscard]] List<std::pair<detail::Text, Var>> named_parameters() const {
        List<std::pair<detail::Text, Var>> result;
        for_each_parameter([&](const detail::Member& member) { result.push_back({member.path(), *member.var}); });
        return result;
    }

    NABLA_LAZY void zero_grad() const {
        visit([](const detail::Member& member) {
            if (member.var) member.var->zero_grad();
        });
    }

    /// With false, freezes the parameters and drops their gradients.
    NABLA_LAZY void set_requires_grad(Flag wanted) {
        detail::refuse_in_trace("set_requires_grad");
        visit([wanted](const detail::Member& member) {
            if (member.role != detail::Role::Parameter) return;
            detail::Node& leaf = *detail::Access::node(*member.var);
            leaf.requires_grad = wanted && detail::is_float(leaf.dtype);
            if (!wanted) member.var->zero_grad();
        });
    }

    [[nodiscard]] bool is_training() const {
        if (detail::LeafObserver::current) detail::LeafObserver::current->asked_mode(is_training_);
        detail::note_module(*this, &is_training_);
        return is_training_;
    }

    NABLA_LAZY void train(Flag mode = true) {
        detail::refuse_in_trace(mode ? "train" : "eval");
        visit([mode](const detail::Member& member) {
            if (member.module) member.module->is_training_ = mode;
        });
    }

    NABLA_LAZY void eval() { train(false); }

    // These convert in place, for every handle to a parameter.

    /// Counters and the streams of dropout stay on the CPU, which alone reads them.
    NABLA_LAZY void on(Device device) {
        const detail::Call call("on");
        convert([device](const detail::MemberSlot& slot, const Tensor& x) {
            const bool is_counter = x.rank() == 0 && !detail::is_float(x.dtype());
            const detail::AllocateFrom allocator(slot.home());
            return is_counter || slot.role == detail::Role::RandomState ? x : x.on(device);
        });
    }

    /// Integer buffers and quantized weights stay as they are. The placeholders of NoInit still take no memory.
    NABLA_LAZY void dtype(DType target) {
        const detail::Call call("dtype");
        if (!detail::is_float(target)) detail::fail<DTypeError>("a module's dtype must be a float, not ", target);
        convert([target](const detail::MemberSlot& slot, const Tensor& x) {
            using namespace detail;
            if (!is_float(x.dtype()) || x.dtype() == target || slot.role == Role::Quantized) return x;
            if (!is_unset(x)) return slot.converted(x, target);
            const AllocateFrom allocator(slot.home());
            return view(cast(view(x, {}, {}), target), shape_of(x), body(x).strides);
        });
    }

    NABLA_LAZY void f32() { dtype(DType::F32); }
    NABLA_LAZY void f64() { dtype(DType::F64); }

    /// Rounds the weights of Linear, Embedding, attention and recurrent layers to 8 or 4 bits, and frees their floats.
    /// They are constants from then on. Those that are quantized already keep their bits.
    NABLA_LAZY void quantize(Integer bits);

    /// The parameters and buffers under PyTorch's names. It copies no element, and later training leaves it as it is.
    NABLA_LAZY [[nodiscard]] TensorMap state_dict(std::string_view prefix = "") const {
        const detail::Call call("state_dict");
        return as_map(state_members(prefix, false));
    }

    /// Takes every value, or else none. Names that do not start with `prefix`, such as "encoder.", are ignored.
    NABLA_LAZY void load_state_dict(const TensorMap& map, std::string_view prefix = "") {
        const detail::Call call("load_state_dict");
        detail::load_members(state_members(prefix, false), map, prefix);
    }

    /// Gives the names that start with `prefix` and were not used. A missing name is still an error.
    NABLA_LAZY List<detail::Text> load_state_dict(const TensorMap& map, std::string_view prefix, ExtraNames extra) {
        const detail::Call call("load_state_dict");
        List<detail::MemberSlot> all = state_members(prefix, false);
        TensorMap own, used;
        for (const detail::MemberSlot& slot : all) {
            own.emplace(slot.name, {});
            // A quantized weight may also come as floats.
            if (slot.role == detail::Role::Quantized) own.emplace(detail::owner_of_codes(slot.name), {});
        }
        List<detail::Text> unused;
        for (const auto& [name, value] : map) {
            if (extra == ExtraNames::Refuse || own.contains(name) || own.contains(detail::owner_of_codes(name)))
                used.emplace(name, value);
            else if (name.starts_with(prefix)) unused.push_back(name);
        }
        detail::load_members(std::move(all), used, prefix);
        return unused;
    }

    NABLA_LAZY List<detail::Text> load_state_dict(const TensorMap& map, ExtraNames extra) {
        return load_state_dict(map, "", extra);
    }

    /// The state of the streams of dropout, which PyTorch's state has no names for.
    NABLA_LAZY [[nodiscard]] TensorMap random_state(std::string_view prefix = "") const {
        const detail::Call call("random_state");
        return as_map(state_members(prefix, true));
    }

    NABLA_LAZY void load_random_state(const TensorMap& map, std::string_view prefix = "") {
        const detail::Call call("load_random_state");
        detail::load_members(state_members(prefix, true), map, prefix);
    }

    // A virtual destructor refers to operator delete. With our own it does not bring in the system's heap.
    // Inlined, they would look to GCC like a delete of an interior pointer.

    NABLA_NOINLINE static void* operator new(std::size_t bytes) { // NOLINT(misc-new-delete-overloads)
        detail::Block block(static_cast<detail::Index>(detail::alignment + bytes));
        char* const start = static_cast<char*>(block.data());
        new (start) detail::Block(std::move(block));
        return start + detail::alignment;
    }
    NABLA_NOINLINE static void operator delete(void* object) {
        if (!object) return;
        const detail::Block block =
            std::move(*reinterpret_cast<detail::Block*>(static_cast<char*>(object) - detail::alignment));
    }
    static void* operator new(std::size_t, void* place) noexcept { return place; }
    static void operator delete(void*, void*) noexcept {}

private:
    template <class Model>
    friend Model clone(const Model& model);
    template <class>
    friend void detail::refuse_if_stateful(const Module& module);
    template <class Function>
    friend void detail::for_each_tensor_buffer(const Module& module, const Function& function);

    /// Calls `function` for this module and all that it holds. Asking for the members changes nothing.
    template <class Function>
    void visit(const Function& function, std::string_view prefix = "", bool only_tensors = false) const {
        auto* const self = const_cast<Module*>(this);
        const detail::Member root{nullptr, prefix, detail::Role::Module, self, nullptr, nullptr};
        function(root);
        Members add(root, {&function,
                           [](const void* closure, const detail::Member& member) {
                               (*static_cast<const Function*>(closure))(member);
                           },
                           only_tensors});
        self->members(add);
    }

    template <class Function>
    void for_each_parameter(const Function& function) const {
        const detail::Call call("parameters");
        detail::NodeSet seen;
        visit([&](const detail::Member& member) {
            if (member.role != detail::Role::Parameter || !seen.add(detail::Access::node(*member.var))) return;
            function(member);
        });
    }

    /// The random states, or else the parameters and buffers, or by default both.
    NABLA_LAZY List<detail::MemberSlot> state_members(std::string_view prefix = "",
                                                      std::optional<bool> random = {}) const {
        detail::refuse_in_trace("state_dict");
        List<detail::MemberSlot> result;
        TensorMap names;
        const auto collect = [&](const detail::Member& member) {
            if (member.module || (random && *random != (member.role == detail::Role::RandomState))) return;
            result.push_back({member.path(), member.role, member.var, member.tensor});
            if (!names.emplace(result.back().name, {}).second)
                detail::fail<Error>("two members are named ", result.back().name.c_str());
        };
        visit(collect, prefix);
        return result;
    }

    NABLA_LAZY static TensorMap as_map(const List<detail::MemberSlot>& all) {
        TensorMap map;
        for (const detail::MemberSlot& slot : all) map.emplace(slot.name, slot.value());
        return map;
    }

    /// All that can fail comes first.
    template <class Function>
    void convert(const Function& function) {
        List<detail::MemberSlot> all = state_members();
        List<Tensor> gradients;
        for (detail::MemberSlot& slot : all) {
            slot.next = function(slot, slot.value());
            gradients.push_back(slot.var && slot.var->has_grad() ? function(slot, slot.var->grad()) : Tensor());
        }
        for (std::size_t i = 0; i < all.size(); ++i) {
            if (detail::Access::body(all[i].next) != detail::Access::body(all[i].value())) all[i].note_change();
            all[i].value() = std::move(all[i].next);
            if (detail::Node* const leaf = all[i].node()) {
                leaf->dtype = detail::body(all[i].value()).dtype;
                leaf->device = detail::device_of(all[i].value());
                leaf->grad = std::move(gradients[i]);
            }
        }
    }

    bool is_training_ = true;
    bool is_users_ = true;
};

inline Members& Members::operator()(std::string_view name, Module& module) {
    const detail::Member member{&parent_, name, detail::Role::Module, &module, nullptr, nullptr};
    visitor_(member);
    Members inner(member, visitor_);
    module.members(inner);
    return *this;
}

} // namespace nn

namespace detail {
namespace bases {

/// The base of our own layers. It makes `layer(...)` mean `layer.forward(...)`, and `members` mean `name_members`. A
/// `forward` that uses any member calls `note_module`.
template <class Self>
class Layer : public nn::Module {
public:
    Layer() : Module(BuiltIn{}) {}

    template <class... Arguments>
    [[nodiscard]] auto operator()(Arguments&&... arguments) const {
        return static_cast<const Self&>(*this).forward(std::forward<Arguments>(arguments)...);
    }

    void members(nn::Members& add) override { name_members_(*this, add); }
    NABLA_LAZY void name_members(nn::Members&) {}

private:
    static void name_members_of(Layer& layer, nn::Members& add) { static_cast<Self&>(layer).name_members(add); }

    /// The vtable may be that of a file with other flags. This leads to the file that made the layer (core/flags.hpp).
    void (*name_members_)(Layer&, nn::Members&) = name_members_of;
};

} // namespace bases

using bases::Layer;

} // namespace detail
} // namespace nabla
