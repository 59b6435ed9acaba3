// `compile`: a function is traced once, and the trace is run from then on. cache.hpp finds the trace for a call, and
// plan.hpp runs it.
#pragma once

#include "show.hpp"

namespace nabla {
namespace detail {

template <class Result, class Class, class... Parameters>
std::true_type is_const_member(Result (Class::*)(Parameters...) const);

/// Whether the copies of a function always do the same: what it captures by value is plain bytes, and never changes.
template <class Function, class = std::true_type>
inline constexpr bool has_equal_copies = std::is_pointer_v<Function>;

template <class Function>
inline constexpr bool has_equal_copies<Function, decltype(is_const_member(&Function::operator()))> =
    std::is_trivially_copyable_v<Function>;

template <bool IsShared>
struct CacheHandle {
    CacheHandle() : memory(new_cache()) {}
    CacheHandle(const CacheHandle& other) : memory(IsShared ? other.memory : new_cache()) {}
    CacheHandle(CacheHandle&&) noexcept = default;
    CacheHandle& operator=(const CacheHandle& other) { return *this = CacheHandle(other); } // NOLINT(*-assign*)
    CacheHandle& operator=(CacheHandle&&) noexcept = default;
    ~CacheHandle() = default;

    Tensor memory;
};

template <class, class = void>
inline constexpr bool is_tuple = false;

template <class X> // NOLINTNEXTLINE(modernize-type-traits): for other types, tuple_size_v would be a hard error
inline constexpr bool is_tuple<X, std::void_t<decltype(std::tuple_size<X>::value)>> = true;

/// What `compile` returns. It is called as a Transformed is, but makes no list where the function has none.
template <class Function>
class Compiled {
public:
    explicit Compiled(Function function) : function_(std::move(function)) {}

    template <class... Xs, Require<(is_array<Xs> && ...)> = 0>
    auto operator()(Xs&&... arguments) const {
        const Passed passed[] = {{arguments, std::is_same_v<Xs, Plain<Xs>>}..., {}};
        return run(sizeof...(Xs), passed, nullptr,
                   [this](const List<Var>& xs) { return call_with_items<sizeof...(Xs)>(function_, xs); });
    }

    template <class Same = Function>
    auto operator()(const List<Var>& arguments) const {
        return run(arguments.size(), nullptr, arguments.begin(),
                   [this](const List<Var>& xs) { return call_with_list<0, Same>(function_, xs); });
    }

    /// How many traces are kept now.
    [[nodiscard]] std::size_t trace_count() const { return trace_count_of(cache_.memory); }

    /// The size of the block that holds the intermediate values of a call, for the trace that needs the most.
    [[nodiscard]] std::size_t block_bytes() const { return block_bytes_of(cache_.memory); }

    friend const Tensor& cache_of(const Compiled& compiled) { return compiled.cache_.memory; }

#ifndef NABLA_NO_IO
    /// For each trace: its inputs, what is computed ahead, its steps with what they have fused, and their memory.
    friend std::ostream& operator<<(std::ostream& stream, const Compiled& compiled) {
        NABLA_NEEDS_LINK_ORDER("printing_of_traces");
        return stream << text_of_cache(compiled.cache_.memory, false);
    }
#endif

private:
    template <class Caller>
    auto run(std::size_t count, const Passed* passed, const Var* listed, const Caller& caller) const {
        using Returned = decltype(caller(List<Var>()));
        using Given = decltype(Results<Returned>::from({}));
        const auto function = [&](const List<Var>& xs, List<Var>& list) {
            Results<Returned>::append(caller(xs), list);
        };
        CompiledCall call{function, count, passed, listed, nullptr, nullptr};
        Given results;
        if constexpr (is_tuple<Given>) {
            call_into_tuple(call, results, std::make_index_sequence<std::tuple_size_v<Given>>());
        } else if constexpr (is_var<Given>) {
            call_into(call, results);
        } else if constexpr (std::is_same_v<Given, List<Var>>) {
            call.result_list = &results;
            call_compiled(cache_.memory, call);
        } else {
            call_into(call, results.value, results.grad);
        }
        return results;
    }

    template <class Group, std::size_t... Positions>
    void call_into_tuple(CompiledCall& call, Group& results, std::index_sequence<Positions...>) const {
        using std::get;
        call_into(call, get<Positions>(results)...);
    }

    template <class... Vars>
    void call_into(CompiledCall& call, Vars&... results) const {
        Var* const places[] = {&results..., nullptr};
        call.result_places = places;
        call_compiled(cache_.memory, call);
        call.result_places = nullptr;
    }

    mutable Function function_; ///< a lambda may be mutable
    CacheHandle<has_equal_copies<Function>> cache_;
};

} // namespace detail

/// `f`, traced once for each combination of shapes, dtypes and modes, and replayed from then on. The 32 traces that
/// were used last are kept, in the Arena or heap that is in use now.
template <class Function>
[[nodiscard]] detail::Compiled<Function> compile(Function f) {
    return detail::Compiled<Function>(std::move(f));
}

/// The traces that a compiled function has kept so far, in Graphviz's language.
template <class Function>
[[nodiscard]] std::string to_dot(const detail::Compiled<Function>& compiled) {
    NABLA_NEEDS_LINK_ORDER("to_dot");
    return detail::text_of_cache(cache_of(compiled), true);
}

} // namespace nabla
