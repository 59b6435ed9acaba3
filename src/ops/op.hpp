// Elementwise operations as objects, for importers of models and others who choose an operation at run time.
#pragma once

#include "activations.hpp"
#include "arithmetic.hpp"
#include "blending.hpp"
#include "exponentials.hpp"
#include "gated_activations.hpp"
#include "logic.hpp"
#include "math.hpp"
#include "remainders.hpp"
#include "trigonometry.hpp"

namespace nabla {
namespace detail {

#define NABLA_X(name, Struct)                                                                                          \
    NABLA_COMPILED_ONCE(const MapOp& map_op<op::Struct, Tensor>());                                                    \
    NABLA_COMPILED_ONCE(const MapOp& map_op<op::Struct, Var>());
NABLA_ELEMENTWISE_OPS(NABLA_X)
NABLA_X(relu_backward, ReluBackward)
NABLA_X(clamp, ClampByTensors)
NABLA_X(lerp, Lerp)
NABLA_X(nan_to_num, NanToNum)
#undef NABLA_X

} // namespace detail

enum class OpType : std::uint8_t { Unary, Binary, Comparison, Selection };

class Op {
public:
    /// `Op::relu()` and the like bring in the code of that one operation.
#define NABLA_X(name, Struct)                                                                                          \
    template <class Definition = detail::op::Struct>                                                                   \
    [[nodiscard]] static Op name() {                                                                                   \
        return of<Definition>();                                                                                       \
    }
    NABLA_ELEMENTWISE_OPS(NABLA_X)
#undef NABLA_X

    /// This and `find` bring in all of them.
    NABLA_LAZY [[nodiscard]] static List<Op> all() {
#define NABLA_X(name, Struct) of<detail::op::Struct>(),
        return {NABLA_ELEMENTWISE_OPS(NABLA_X)};
#undef NABLA_X
    }

    /// By our name, ONNX's or one of TensorFlow's. Case matters, and an unknown name is an Error.
    NABLA_LAZY [[nodiscard]] static Op find(std::string_view name) {
        for (const Op& op : all())
            if (op.answers_to(name)) return op;
        detail::fail<Error>("Op::find: there is no elementwise operation \"", name, "\"; Op::all() lists them");
    }

    std::string_view name() const { return names_->name; }
    /// Stable: it is never given to another operation.
    int number() const { return names_->number; }
    /// How many tensors it takes.
    int arity() const { return table_->arity - setting_count_; }

    OpType type() const {
        if (table_->typing == detail::Typing::Comparison) return OpType::Comparison;
        if (table_->typing == detail::Typing::Selection) return OpType::Selection;
        return arity() == 1 ? OpType::Unary : OpType::Binary;
    }

    /// These are empty where the other library has no such operation.
    std::string_view onnx_name() const { return names_->onnx; }
    std::string_view tensorflow_name() const { return names_->tensorflow[0] ? names_->tensorflow[0] : ""; }
    List<std::string_view> tensorflow_names() const {
        List<std::string_view> names;
        for (const char* const name : names_->tensorflow)
            if (name) names.push_back(name);
        return names;
    }

    /// The same operation with other settings: the slope of leaky_relu, the alpha of elu, the bounds of clamp.
    [[nodiscard]] Op with_args(std::initializer_list<Scalar> settings) const {
        if (settings.size() != detail::to_size(setting_count_))
            detail::fail<Error>(name(), " takes ", setting_count_, " settings, not ", settings.size());
        Op result = *this;
        std::copy(settings.begin(), settings.end(), result.settings_);
        return result;
    }
    template <class... Numbers, detail::Require<(detail::is_number<Numbers> && ...)> = 0>
    [[nodiscard]] Op with_args(Numbers... settings) const {
        return with_args({Scalar(settings)...});
    }

    [[nodiscard]] Shape output_shape(const List<Shape>& inputs) const {
        const detail::Call call(names_->name);
        require_arity(inputs.size());
        Shape shape;
        for (const Shape& input : inputs) shape = broadcast_shape(shape, input);
        return shape;
    }
    template <class... Rest>
    [[nodiscard]] Shape output_shape(const Shape& first, const Rest&... rest) const {
        return output_shape(List<Shape>{first, rest...});
    }
    /// `{2, 3}` is one shape, not a list of two.
    template <class T, detail::Require<detail::is_integer<T>> = 0>
    [[nodiscard]] Shape output_shape(std::initializer_list<T> extents) const {
        Dims only;
        for (const Integer extent : extents) only.push_back(extent);
        return output_shape(Shape(only));
    }
    [[nodiscard]] Shape output_shape(const Shape& a, const Shape& b) const { return output_shape(List<Shape>{a, b}); }

    /// For inputs that have axes. A DTypeError if the operation does not take these dtypes.
    [[nodiscard]] DType output_dtype(const List<DType>& inputs) const {
        const detail::Call call(names_->name);
        require_arity(inputs.size());
        detail::Promotion promotion;
        for (std::size_t i = 0; i < inputs.size(); ++i) {
            if (i == 0 && type() == OpType::Selection) detail::require_mask(inputs[i]);
            else promotion.add_tensor(inputs[i], true);
        }
        for (int i = 0; i < setting_count_; ++i) promotion.add_number(settings_[i]);
        const DType result = promotion.types(table_->typing).result;
        if (table_->typing == detail::Typing::Bits) table_->check(nullptr, result);
        return result;
    }
    template <class... Rest>
    [[nodiscard]] DType output_dtype(DType first, Rest... rest) const {
        return output_dtype(List<DType>{first, rest...});
    }

    template <class... Inputs>
    [[nodiscard]] detail::Mixed<Inputs...> operator()(Inputs&&... inputs) const {
        const Operands operands = with_settings({std::forward<Inputs>(inputs)...});
        return detail::apply_map<detail::Mixed<Inputs...>>(*table_, operands.list);
    }

    /// Writes the result to `target`, which keeps its shape and dtype: in place if it alone owns its buffer.
    NABLA_LAZY Tensor& into(const Tensor& x, Tensor& target) const { return write({x}, target); }
    template <class Y>
    detail::For<Tensor&, Tensor, Y> into(const Tensor& x, const Y& y, Tensor& target) const {
        return write({x, y}, target);
    }

    /// `into`, with the first input as the target.
    template <class... Rest>
    detail::For<Tensor&, Tensor, Rest...> in_place(Tensor& x, const Rest&... rest) const {
        return write({std::as_const(x), rest...}, x);
    }

    /// The gradient for each input, in its shape, given that for the output. For Vars it can be differentiated in turn.
    NABLA_LAZY [[nodiscard]] List<Tensor> diff(const List<Tensor>& inputs, const Tensor& upstream) const {
        List<Var> constants;
        for (const Tensor& input : inputs) constants.push_back(input);
        List<Tensor> result;
        for (const Var& gradient : gradients(constants, upstream)) result.push_back(gradient.value());
        return result;
    }
    template <class X, detail::Require<detail::is_var<X>> = 0>
    [[nodiscard]] List<Var> diff(const List<Var>& inputs, const X& upstream) const {
        return gradients(inputs, upstream);
    }
    NABLA_LAZY [[nodiscard]] List<Var> diff(std::initializer_list<Var> inputs, const Var& upstream) const {
        return gradients(inputs, upstream);
    }
    NABLA_LAZY [[nodiscard]] List<Tensor> diff(std::initializer_list<Tensor> inputs, const Tensor& upstream) const {
        return diff(List<Tensor>(inputs), upstream);
    }

    friend bool operator==(const Op& a, const Op& b) {
        const auto same = [](Scalar x, Scalar y) { return x.as<double>() == y.as<double>(); };
        return a.number() == b.number() && std::equal(a.settings_, a.settings_ + a.setting_count_, b.settings_, same);
    }
    friend bool operator!=(const Op& a, const Op& b) { return !(a == b); }

#ifndef NABLA_NO_IO
    friend std::ostream& operator<<(std::ostream& stream, const Op& op) {
        stream << op.name();
        for (int i = 0; i < op.setting_count_; ++i) stream << (i == 0 ? "(" : ", ") << op.settings_[i].as<double>();
        return stream << (op.setting_count_ > 0 ? ")" : "");
    }
#endif

private:
    struct Operands {
        detail::Operand list[detail::max_arity];
    };

    Op() = default;

    template <class Definition>
    static Op of() {
        Op op;
        op.names_ = &Definition::names;
        op.table_ = &detail::map_op<Definition, Var>();
        op.setting_count_ = Definition::settings;
        for (int i = 0; i < Definition::settings; ++i) op.settings_[i] = Definition::default_setting(i);
        return op;
    }

    bool answers_to(std::string_view wanted) const {
        const auto matches = [&](const char* known) { return known && !wanted.empty() && wanted == known; };
        return matches(names_->name) || matches(names_->onnx) || matches(names_->tensorflow[0]) ||
               matches(names_->tensorflow[1]);
    }

    void require_arity(std::size_t count) const {
        const detail::Call call(names_->name);
        if (count != detail::to_size(arity())) detail::fail<Error>("it takes ", arity(), " inputs, not ", count);
    }

    Operands with_settings(std::initializer_list<detail::Operand> inputs) const {
        return with_settings(inputs.begin(), inputs.size());
    }

    Operands with_settings(const detail::Operand* inputs, std::size_t count) const {
        require_arity(count);
        Operands operands;
        std::copy_n(settings_, setting_count_, std::copy_n(inputs, count, operands.list));
        return operands;
    }

    NABLA_LAZY Tensor& write(std::initializer_list<detail::Operand> inputs, Tensor& target) const {
        const Operands operands = with_settings(inputs);
        detail::apply_map_to(target, *table_, operands.list);
        return target;
    }

    NABLA_LAZY List<Var> gradients(const List<Var>& inputs, const Var& upstream) const {
        using namespace detail;
        Call call(names_->name, upstream);
        List<Operand> given;
        for (const Var& input : inputs) given.push_back(input);
        const Operands operands = with_settings(given.begin(), given.size());
        Saved<Var> s;
        s.output = apply_map<Var>(*table_, operands.list);
        if (shape_of(upstream) != shape_of(s.output))
            fail<ShapeError>("the upstream gradient must have the output's shape, ", shape_of(s.output));
        const DType dtype = float_type(promote(s.output.dtype(), upstream.dtype()));
        Var* const saved[] = {&s.x, &s.y, &s.z};
        for (int i = 0; i < table_->arity; ++i)
            *saved[i] = i < arity() ? inputs[to_size(i)] : Tensor::full({}, operands.list[i].number, dtype);
        List<Var> result;
        for (const Var& input : inputs) {
            require_one_device(input, upstream);
            s.upstream = upstream.dtype(dtype);
            if (!is_float(input.dtype())) result.push_back(filled(shape_of(input), 0, dtype, device_of(input)));
            else result.push_back(sum_to(table_->gradient_by_operand(s), shape_of(input)).dtype(input.dtype()));
            ++s.wrt;
        }
        return result;
    }

    const detail::OpNames* names_ = nullptr;
    const detail::MapOp* table_ = nullptr;
    int setting_count_ = 0;
    Scalar settings_[2];
};

} // namespace nabla
