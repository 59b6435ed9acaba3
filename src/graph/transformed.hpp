// What a transform returns: a function that can be called, and transformed again, as the user's own can.
//
// Only this thin layer depends on the type of the user's function. A transform sees a function from a list of Vars to
// a list of Vars, and so is compiled once.
#pragma once

#include "../autodiff/var.hpp"
#include "../core/callback.hpp"

#include <array>

namespace nabla::detail {

/// It appends its results to the second list.
using ListFunction = Callback<const List<Var>&, List<Var>&>;

NABLA_LAZY List<Var> results_of_call(ListFunction function, const List<Var>& arguments) {
    const Override<const CallSite*> own_errors(CallSite::current, nullptr);
    List<Var> results;
    function(arguments, results);
    return results;
}

template <std::size_t>
using VarAt = const Var&;

template <class Function, std::size_t... Positions>
constexpr bool takes_vars(std::index_sequence<Positions...>) {
    return std::is_invocable_v<Function&, VarAt<Positions>...>;
}

template <class Function, std::size_t... Positions>
auto call_with_vars(Function& function, [[maybe_unused]] const List<Var>& xs, std::index_sequence<Positions...>) {
    return function(xs[Positions]...);
}

/// Calls a function that was given `Count` arguments: with those if it takes them, and else with their list.
template <std::size_t Count, class Function>
auto call_with_items(Function& function, const List<Var>& xs) {
    constexpr std::make_index_sequence<Count> positions;
    constexpr bool takes_list = !takes_vars<Function>(positions);
    static_assert(std::disjunction_v<std::bool_constant<!takes_list>, std::is_invocable<Function&, const List<Var>&>>,
                  "the function must take a const Var& for each argument, or one List<Var>");
    if constexpr (takes_list) return function(xs);
    else return call_with_vars(function, xs, positions);
}

/// Calls a function that was given a list: with the list if it takes one, and else with the items.
template <std::size_t Count = 0, class Function>
auto call_with_list(Function& function, const List<Var>& xs) {
    static_assert(Count <= 16, "the function must take a const Var& for each argument, or one List<Var>");
    if constexpr (Count > 16) {
        return Var(); // so that no further error follows
    } else if constexpr (std::is_invocable_v<Function&, const List<Var>&>) {
        return function(xs);
    } else if constexpr (takes_vars<Function>(std::make_index_sequence<Count>{})) {
        if (xs.size() != Count) fail<Error>("the function takes ", Count, " arguments, and the list has ", xs.size());
        return call_with_vars(function, xs, std::make_index_sequence<Count>{});
    } else {
        return call_with_list<Count + 1>(function, xs);
    }
}

template <class, class = void>
inline constexpr bool is_range = false;

template <class X>
inline constexpr bool is_range<X, std::void_t<decltype(std::begin(std::declval<const X&>()))>> = true;

/// How what a function returns becomes a list, and a list becomes what its transform returns.
template <class Returned, class = void>
struct Results {
    static_assert(is_range<Returned>, "the function must return a Var, or a List, pair, tuple or array of Vars");

    static void append(const Returned& returned, List<Var>& list) {
        for (const auto& x : returned) list.push_back(x);
    }
    static List<Var> from(List<Var> list) { return list; }
};

template <class>
using AsVar = Var;

/// For a pair, tuple or array, which comes back with a Var in each place.
template <class Returned, class Rebuilt, class = std::make_index_sequence<std::tuple_size_v<Returned>>>
struct TupleResults;

template <class Returned, class Rebuilt, std::size_t... Positions>
struct TupleResults<Returned, Rebuilt, std::index_sequence<Positions...>> {
    static void append(const Returned& returned, List<Var>& list) {
        using std::get;
        (list.push_back(get<Positions>(returned)), ...);
    }
    static Rebuilt from(List<Var> list) { return {std::move(list[Positions])...}; }
};

template <template <class...> class Group, class... Xs>
// NOLINTNEXTLINE(modernize-type-traits): for a List, tuple_size_v would be an error
struct Results<Group<Xs...>, std::enable_if_t<std::tuple_size<Group<Xs...>>::value == sizeof...(Xs)>>
    : TupleResults<Group<Xs...>, Group<AsVar<Xs>...>> {};

template <class X, std::size_t Count>
struct Results<std::array<X, Count>> : TupleResults<std::array<X, Count>, std::array<Var, Count>> {};

template <class Returned>
struct Results<Returned, std::enable_if_t<is_array<Returned>>> {
    static void append(Returned returned, List<Var>& list) { list.push_back(std::move(returned)); }
    static Var from(List<Var> list) { return std::move(list[0]); }
};

/// `transform(function, arguments)` gives a List<Var>. `Transform::Gives<R>` is the type as which that is returned, if
/// the user's function returns an R.
template <class Function, class Transform>
class Transformed {
public:
    Transformed(Function function, Transform transform)
        : function_(std::move(function)), transform_(std::move(transform)) {}

    template <class... Xs, Require<(is_array<Xs> && ...)> = 0>
    auto operator()(const Xs&... arguments) const {
        return run(List<Var>{Var(arguments)...},
                   [this](const List<Var>& xs) { return call_with_items<sizeof...(Xs)>(function_, xs); });
    }

    template <class Same = Function>
    auto operator()(const List<Var>& arguments) const {
        return run(arguments, [this](const List<Var>& xs) { return call_with_list<0, Same>(function_, xs); });
    }

    const Transform& transform() const { return transform_; }

private:
    template <class Caller>
    auto run(const List<Var>& arguments, const Caller& caller) const {
        using Returned = decltype(caller(arguments));
        const auto listed = [&](const List<Var>& xs, List<Var>& results) {
            Results<Returned>::append(caller(xs), results);
        };
        return Results<typename Transform::template Gives<Returned>>::from(transform_(listed, arguments));
    }

    mutable Function function_; ///< a lambda may be mutable
    Transform transform_;
};

} // namespace nabla::detail
