// The checks that run over every row of the table in operations/.
#include "operations/applied_primitives.hpp"
#include "operations/declarations.hpp"
#include "operations/table.hpp"

namespace operations {

DType promised_dtype(Gives gives, DType input) {
    const DType widened = input == F16 || input == BF16 ? F32 : input;
    switch (gives) {
    case Gives::Same: return input;
    case Gives::Arithmetic:
    case Gives::Extreme: return widened;
    case Gives::Total: return is_floating(input) ? widened : I64;
    case Gives::Float: return input == F64 ? F64 : F32;
    case Gives::Flags: return Bool;
    case Gives::Positions: return I64;
    case Gives::Single: return F32;
    default: return F64;
    }
}

/// How far a result of this dtype may be from its reference.
double tolerance_of(const Case& test, DType dtype) {
    if (test.row.gives == Gives::Same || test.row.gives == Gives::Extreme || !is_floating(dtype)) return 0;
    if (test.has(many_roundings)) return dtype == F64 ? 1e-12 : 2e-5;
    return dtype == F64 ? 1e-14 : 2e-6;
}

/// Both forms of the call must give the promised dtype and the reference's values, and leave the inputs alone.
void check_values_in(const Case& test, DType dtype) {
    const List<Tensor> inputs = draw(test, dtype);
    const std::string name = text("in ", dtype);
    if (dtype == Bool && test.has(refuses_bool)) {
        CHECK_ERROR(DTypeError, call_with(test.row.on_tensors, inputs, test.settings), test.row.name, "Bool");
        CHECK_ERROR(DTypeError, function_of(test)(vars_of(test, inputs)), test.row.name, "Bool");
        return;
    }
    List<Array> before;
    for (const Tensor& input : inputs) before.push_back(Array(input));
    const Tensor result = call_with(test.row.on_tensors, inputs, test.settings);
    const DType promised = promised_dtype(test.row.gives, dtype);
    if (result.dtype() != promised) require(text(result.dtype(), ", not ", promised), name);

    Tensor expected = call_with(test.row.reference, before, test.settings).tensor();
    if (!is_floating(promised)) expected = expected.dtype(I64).dtype(promised); // integers wrap around
    require(mismatch(result, expected, tolerance_of(test, promised)), name);

    if (test.is_as_written()) {
        List<Tensor> views; // in a different layout for each input and each dtype
        for (const Tensor& x : inputs)
            views.push_back(x.rank() == 0 ? x : layouts(x)[(views.size() + static_cast<std::size_t>(dtype)) % 3 + 1]);
        require(mismatch(call_with(test.row.on_tensors, views, test.settings), expected, tolerance_of(test, promised)),
                name + ", with strides");
    }

    const Var recorded = results_of(function_of(test), vars_of(test, inputs))[0];
    if (recorded.dtype() != promised) require(text("a Var of ", recorded.dtype(), ", not ", promised), name);
    require(mismatch(recorded, result, 0), name + ", a Var against a Tensor");
    for (std::size_t i = 0; i < inputs.size(); ++i)
        require(mismatch(inputs[i], before[i].tensor(), 0), name + ", an input has changed");
}

void check_values(const Case& test) {
    check_values_in(test, F64);
    if (test.is_as_written()) check_values_in(test, F32);
}

void check_dtypes(const Case& test) {
    if (test.kind != Kind::First) return;
    for (const DType dtype : {F16, BF16, I8, U8, I32, I64, Bool}) check_values_in(test, dtype);
}

/// The same numbers, with every input that holds values as F64.
List<Tensor> in_double(const Case& test, List<Tensor> inputs) {
    for (std::size_t i = 0; i < inputs.size(); ++i)
        if (test.inputs[i].holds_values()) inputs[i] = inputs[i].f64();
    return inputs;
}

/// Values and gradients in F32, or with one narrow input among others in F64, are close to those in F64.
void check_precisions(const Case& test) {
    if (!test.is_as_written()) return;
    const auto compare = [&](const List<Tensor>& inputs, double tolerance, const std::string& how) {
        require_close(test, results_of(function_of(test), vars_of(test, inputs)),
                      results_of(function_of(test), vars_of(test, in_double(test, inputs))), tolerance, how);
    };
    compare(draw(test, F32), 5e-5, "in F32");
    if (test.kind != Kind::First || test.inputs.size() == 1) return;
    for (std::size_t i = 0; i < test.inputs.size(); ++i) {
        for (const DType dtype : {F32, I32}) {
            List<Tensor> inputs = draw(test, F64);
            inputs[i] = draw(test, dtype)[i];
            compare(inputs, 1e-6, text("with input ", i, " in ", dtype));
        }
    }
}

/// `loss_of` the function, the `weighted_sum` of that loss's gradients, and so on: `count` numbers, each of which
/// holds derivatives of one order more.
List<Var> losses_of(const Function& function, const List<Var>& inputs, std::size_t count) {
    List<Var> losses{loss_of(function(inputs))};
    while (losses.size() < count) losses.push_back(weighted_sum(gradients_of(losses.back(), inputs, true)));
    return losses;
}

/// Compares derivatives with central differences along a random direction for each input, which takes a few calls
/// where a whole Jacobian would take two for each element. A row's first case is taken to the third derivative.
void check_derivatives(const Case& test) {
    const List<Tensor> inputs = draw(test, F64);
    const List<Var> vars = vars_of(test, inputs);
    const Function function = function_of(test);
    const Var y = function(vars);
    if (std::none_of(vars.begin(), vars.end(), [](const Var& x) { return x.requires_grad(); })) return;
    const std::size_t orders = !y.requires_grad() ? 1 : test.kind == Kind::First ? 3 : 2;
    const bool is_rounded = y.requires_grad() && y.dtype() == F32;
    const double step = is_rounded ? 1e-2 : 3e-6, tolerance = is_rounded ? 1e-3 : 1e-7;

    const List<Var> losses = losses_of(function, vars, orders);
    List<List<Var>> gradients;
    for (const Var& loss : losses) gradients.push_back(gradients_of(loss, vars, false));
    for (std::size_t i = 0; i < vars.size(); ++i) {
        if (!vars[i].requires_grad()) continue;
        Array direction(weights_for(vars[i], 10 + i));
        if (test.inputs[i].domain == "symmetric") direction = direction + transposed(direction);
        const auto shifted = [&](double distance) {
            List<Var> moved = vars;
            moved[i] = Var::leaf(inputs[i] + direction.tensor() * distance);
            return losses_of(function, moved, orders);
        };
        const List<Var> above = shifted(step), below = shifted(-step);
        for (std::size_t order = 0; order < orders; ++order) {
            const Array gradient(gradients[order][i].value());
            const std::string name = result_name(1 + order * vars.size() + i, test);
            if (gradient.shape != direction.shape) require(text("shape ", gradient.shape), name);
            if (!std::isfinite(losses[0].item())) continue; // such as the mean of nothing
            const double numeric = (above[order].item() - below[order].item()) / (2 * step);
            require(mismatch(tensor(sum_of((gradient * direction).values), F64), tensor(numeric, F64), tolerance),
                    name);
        }
    }
}

/// A gradient does not depend on which other inputs need one, or on whether it is recorded in turn.
void check_subsets(const Case& test) {
    const List<Tensor> inputs = draw(test, F64);
    const List<Var> expected = results_of(function_of(test), vars_of(test, inputs));
    const Subset all = (1U << inputs.size()) - 1;
    for (Subset wanted = test.is_as_written() ? 0 : all; wanted <= all; ++wanted) {
        const List<Var> vars = vars_of(test, inputs, wanted);
        const Var y = function_of(test)(vars), loss = loss_of(y);
        for (const bool create_graph : {false, true}) {
            List<Var> actual{y};
            if (expected.size() > 1)
                for (const Var& gradient : gradients_of(loss, vars, create_graph)) actual.push_back(gradient);
            require_close(test, actual, expected, 1e-11, text("for subset ", wanted, create_graph ? ", recorded" : ""));
        }
    }
}

/// The value, and the gradients that `backward` leaves for this seed.
List<Var> results_of_backward(const Case& test, const List<Tensor>& inputs, const Tensor& seed) {
    const List<Var> vars = vars_of(test, inputs);
    List<Var> results{function_of(test)(vars)};
    if (results[0].requires_grad()) results[0].backward(seed);
    for (const Var& input : vars) results.push_back(input.has_grad() ? input.grad() : input.zeros_like());
    return results;
}

/// `x` with its first slice along `axis` in the place of all, by a stride of 0.
Tensor repeated(const Tensor& x, int axis) { return x.numel() <= 1 ? x : x.narrow(axis, 0, 1).broadcast_to(x.shape()); }

/// Inputs and upstream gradients that are transposed, flipped, sliced or broadcast give what their copies give.
void check_strides(const Case& test) {
    if (!test.is_as_written()) return;
    const List<Tensor> inputs = draw(test, F64);
    const auto arranged = [](const Tensor& x, std::size_t layout, bool is_matrix) {
        if (layout < 4) return x.rank() == 0 ? x : layouts(x)[layout];
        if (is_matrix) return x.rank() > 2 ? repeated(x, 0) : x; // repeated rows would make it singular
        return repeated(x, layout == 4 ? 0 : -1);
    };
    for (std::size_t layout = 1; layout < 7; ++layout) {
        List<Tensor> views, copies;
        for (std::size_t i = 0; i < inputs.size(); ++i) {
            const std::size_t own = layout < 6 ? layout : (i + 3) % 4; // at last, a different layout for each input
            views.push_back(arranged(inputs[i], own, test.inputs[i].is_matrix()));
            copies.push_back(views.back().clone());
        }
        const Tensor seed = weights_for(call_with(test.row.on_tensors, copies, test.settings));
        const Tensor upstream = arranged(seed, layout % 6, false);
        require_close(test, results_of_backward(test, views, upstream),
                      results_of_backward(test, copies, upstream.clone()), test.has(many_roundings) ? 1e-12 : 1e-14,
                      text("in layout ", layout));
    }
}

void check_checkpoint(const Case& test) {
    if (!test.is_as_written()) return;
    const List<Var> vars = vars_of(test, draw(test, F64));
    const Function plain = function_of(test);
    const Function recomputed = [&](const List<Var>& inputs) { return checkpoint(plain, inputs); };
    const int order = test.kind == Kind::First ? 2 : 1;
    const List<Var> actual = results_of(recomputed, vars, order), expected = results_of(plain, vars, order);
    if (actual.size() != expected.size()) require("only one has a gradient", "under checkpoint");
    require_close(test, actual, expected, 1e-12, "under checkpoint");
}

TEST_CASE("table: values, of Tensors and of Vars, with empty axes too") { for_each_case(check_values); }
TEST_CASE("table: every dtype") { for_each_case(check_dtypes); }
TEST_CASE("table: gradients in F32 and in mixed dtypes") { for_each_case(check_precisions); }
TEST_CASE("table: derivatives against finite differences") { for_each_case(check_derivatives); }
TEST_CASE("table: each subset of inputs, with and without create_graph") { for_each_case(check_subsets); }
TEST_CASE("table: strides") { for_each_case(check_strides); }
TEST_CASE("table: checkpoint") { for_each_case(check_checkpoint); }

TEST_CASE("table: every public operation has a row, and every row an operation") {
    // These give no tensor, are private or are a sign in front of a tensor, and `name` is the parameter of a macro.
    std::istringstream others("shape strides rank numel device is_contiguous broadcast_strides item at to_vector "
                              "to_vector2d data copy_to to_string allclose attn_mask key_padding_mask clip_grad_norm "
                              "self expiring name operator- operator+ size bool begin end row_count batches");
    Names listed;
    for (std::string name; others >> name;) listed.insert(name);
    for (const Row& row : all_rows()) listed.insert(row.name);
    const Names declared = public_functions();
    std::string without_row, undeclared;
    for (const std::string& name : declared)
        if (listed.count(name) == 0) without_row += " " + name;
    for (const Row& row : all_rows())
        if (declared.count(row.name) == 0) undeclared += text(" ", row.name);
    CHECK(without_row == "");
    CHECK(undeclared == "");
}

TEST_CASE("table: some row applies each primitive") {
    AppliedPrimitives heard;
    for (const Row& row : all_rows()) {
        for (const Case& test : cases_of(row)) {
            if (!test.is_as_written()) continue;
            for (const int order : {0, 1, 2}) { // some kernels serve only where no gradient is wanted
                const List<Var> inputs = vars_of(test, draw(test, F64), order == 0 ? 0 : every_input);
                results_of(function_of(test), inputs, order);
            }
        }
    }
    std::multiset<std::string> applied = heard.names();
    std::string missed, templates, left_over;
    std::size_t template_count = 0;
    for (const auto& [type, name] : declared_primitives()) {
        const auto found = applied.find(name);
        if (found != applied.end()) applied.erase(found); // two primitives may have one name
        else (name.empty() ? templates : missed) += text(" ", type);
        template_count += name.empty();
    }
    CHECK(missed == "");
    // What is left must be the instances of templates, and one entry for all elementwise operations.
    for (const std::string& name : applied) left_over += text(" ", name);
    INFO(text("declared:", templates, "; applied:", left_over));
    CHECK(applied.size() == template_count + 1);
}

} // namespace operations
