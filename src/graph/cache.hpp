// The traces of one compiled function, and how a call finds the one for its arguments.
#pragma once

#include "cache_entry.hpp"

namespace nabla::detail {

/// Threads may share it. Its memory comes from the allocator in which it was made.
template <class = void>
class Cache : Pinned {
public:
    using Entry = Shared<CacheEntry<>>;

    NABLA_INLINE void serve(const CompiledCall& call) {
        const typename PerCaller<Caller>::Lease caller(callers_);
        if (!caller->entry || !caller->entry->serves(call, caller->inputs.begin())) switch_entry(*caller, call);
        if (Assumptions<>::of(caller->entry->trace).has_writes() && runs_uncompiled(caller->entry->trace, call)) return;
        const CacheEntry<>& entry = *caller->entry;
        if (caller->seat) run_plan(*caller, call);
        else run_recorded(entry, call);
        for (const std::size_t i : entry.undefined_results)
            Access::own_value(call.result_list ? (*call.result_list)[i] : *call.result_places[i]).close();
    }

    /// From the one that was used last.
    List<Entry> entries() {
        const Locked locked(lock_);
        List<Entry> all;
        for (const Entry& entry : entries_)
            if (entry) all.push_back(entry);
        return all;
    }

private:
    static constexpr std::size_t capacity = 32;

    /// Most calls are like the one before. Those touch neither the list of entries nor its lock.
    struct Caller {
        Entry entry;
        Shared<Plan<>::Seat> seat;  ///< in the entry's plan
        List<const Tensor*> inputs; ///< a captured leaf keeps its value at one address, so that is noted only once
        List<std::size_t> made;     ///< the captures whose values are made for each call
        List<Tensor> tensors;       ///< those values, and then the results; undefined between calls
    };

    struct Closing : Pinned {
        explicit Closing(List<Tensor>& list) : tensors(list) {}
        ~Closing() {
            for (Tensor& x : tensors) x.close();
        }
        List<Tensor>& tensors;
    };

    NABLA_INLINE static void run_plan(Caller& caller, const CompiledCall& call) {
        const CacheEntry<>& entry = *caller.entry;
        const Closing closing(caller.tensors);
        const Tensor** const inputs = caller.inputs.begin();
        Tensor* next = caller.tensors.begin();
        for (const std::size_t i : caller.made)
            inputs[call.argument_count + i] = &captured_value(entry.trace, i, *next++);
        const auto give_up = [&](std::size_t input, Tensor& result) { donate(entry, call, input, result); };
        const Donor donor = give_up;
        caller.seat->run(inputs, next, &donor);

        if (call.result_list) move_into(*call.result_list, next, entry.output_count);
        for (std::size_t i = 0; !call.result_list && i < entry.output_count; ++i)
            std::swap(Access::body(Access::own_value(*call.result_places[i])), Access::body(next[i]));
        if (entry.trace.writes.empty()) return;
        const CallSite site("compile");
        commit_writes(entry.trace, next + entry.output_count);
    }

    NABLA_NOINLINE static void move_into(List<Var>& list, Tensor* results, std::size_t count) {
        const CallSite site("compile");
        list.reserve(count);
        for (std::size_t i = 0; i < count; ++i) list.push_back(std::move(results[i]));
    }

    /// Nobody will miss an argument that expires, nor the old value of a leaf that the call writes.
    static void donate(const CacheEntry<>& entry, const CompiledCall& call, std::size_t input, Tensor& result) {
        const bool is_argument = input < call.argument_count;
        const Tensor* x = is_argument && call.argument(input).expiring ? call.argument(input).value : nullptr;
        for (const Write& write : entry.trace.writes)
            if (call.argument_count + write.leaf == input) x = &value_of(entry.trace.captured[write.leaf]);
        for (std::size_t i = 0; x && i < call.argument_count; ++i) {
            const Tensor& other = *call.argument(i).value;
            if (i != input && other.defined() && (&other == x || borrows_from(other, *x))) return;
        }
        if (!x || !is_writable(*x)) return;
        result = *x;
        if (is_argument) const_cast<Tensor*>(x)->close();
    }

    NABLA_NOINLINE static void run_recorded(const CacheEntry<>& entry, const CompiledCall& call) {
        List<Var> inputs = call.arguments();
        for (std::size_t i = 0; i < entry.trace.captured.size(); ++i) inputs.push_back(captured_var(entry.trace, i));
        List<Var> results = Recorded<>::call(entry.recorded, inputs);
        inputs.clear();

        const CallSite site("compile");
        List<Tensor> written;
        for (std::size_t i = entry.output_count; i < results.size(); ++i) written.push_back(value_of(results[i]));
        while (results.size() > entry.output_count) results.pop_back();
        if (!written.empty()) commit_writes(entry.trace, written.begin());
        call.give(std::move(results));
    }

    /// Calls the function itself, if that may write to a leaf that is among the arguments.
    NABLA_NOINLINE static bool runs_uncompiled(const Trace& trace, const CompiledCall& call) {
        for (std::size_t i = 0; i < call.argument_count; ++i) {
            const Node* const node = call.argument(i).node;
            if (!node || !node->is_leaf() || !Assumptions<>::of(trace).may_write(node)) continue;
            call.give(results_of_call(call.function, call.arguments()));
            return true;
        }
        return false;
    }

    NABLA_NOINLINE void switch_entry(Caller& caller, const CompiledCall& call) {
        const AllocateFrom allocator(home_);
        caller.seat = {};
        caller.entry = {};
        caller.inputs.clear();
        caller.made.clear();
        caller.tensors.clear();
        for (std::size_t i = 0; i < call.argument_count; ++i) caller.inputs.push_back(call.argument(i).value);
        Entry entry = find(caller, call);
        if (!entry) entry = add(caller, call);
        for (std::size_t i = 0; entry->plan && i < entry->trace.captured.size(); ++i) {
            Tensor spare;
            const Tensor& value = captured_value(entry->trace, i, spare);
            if (spare.defined()) caller.made.push_back(i);
            caller.inputs.push_back(spare.defined() ? nullptr : &value);
        }
        const std::size_t results = entry->plan ? entry->plan->result_count() : 0;
        while (caller.tensors.size() < caller.made.size() + results) caller.tensors.push_back({});
        if (entry->plan) caller.seat = Shared<Plan<>::Seat>::make(*entry->plan);
        caller.entry = std::move(entry);
    }

    NABLA_NOINLINE Entry find(Caller& caller, const CompiledCall& call) {
        const Locked locked(lock_);
        for (std::size_t i = 0; i < capacity; ++i) {
            if (!entries_[i] || !entries_[i]->serves(call, caller.inputs.begin())) continue;
            move_to_front(i);
            return entries_[0];
        }
        return {};
    }

    /// One thread traces at a time, so the function need not be safe for several. Calls that have a trace go on.
    Entry add(Caller& caller, const CompiledCall& call) {
        const Locked one_tracer(tracing_);
        if (Entry entry = find(caller, call)) return entry;
        for (std::size_t i = 0; i < capacity; ++i) {
            Entry dropped; // dies after the lock is released
            const Locked locked(lock_);
            if (entries_[i] && validity(entries_[i]->trace) == Validity::Never) std::swap(dropped, entries_[i]);
        }
        if (!commons_) commons_ = Shared<Commons<>>::make();
        Entry entry = Entry::make(call, commons_), evicted = entry;

        const Locked locked(lock_);
        std::size_t place = 0;
        while (entries_[place] && place + 1 < capacity) ++place;
        std::swap(entries_[place], evicted);
        move_to_front(place);
        return entry;
    }

    void move_to_front(std::size_t i) {
        for (; i > 0; --i) std::swap(entries_[i], entries_[i - 1]);
    }

    Arena* home_ = current_arena;
    PerCaller<Caller> callers_;
    SpinLock tracing_;
    Shared<Commons<>> commons_;
    SpinLock lock_; ///< for `entries_`
    Entry entries_[capacity];
};

// A Compiled holds its cache as a Tensor, so that with NABLA_SEPARATE the user's file sees none of the above.

NABLA_LAZY Tensor new_cache() {
    const CallSite site("compile");
    return Shared<Cache<>>::make().memory();
}
NABLA_COMPILED_ONCE(Tensor new_cache());

NABLA_LAZY Cache<>& cache_in(const Tensor& memory) {
    if (!memory.defined()) fail<Error>("compile: the function has been moved from");
    return *reinterpret_cast<Cache<>*>(body(memory).data);
}

NABLA_LAZY NABLA_NOINLINE void call_compiled(const Tensor& cache, const CompiledCall& call) {
    // Inside another trace, the function becomes a part of that.
    if (Tracer::current) call.give(results_of_call(call.function, call.arguments()));
    else cache_in(cache).serve(call);
}
NABLA_COMPILED_ONCE(void call_compiled(const Tensor&, const CompiledCall&));

NABLA_LAZY std::size_t trace_count_of(const Tensor& cache) {
    const auto entries = cache_in(cache).entries();
    return entries.size();
}
NABLA_COMPILED_ONCE(std::size_t trace_count_of(const Tensor&));

NABLA_LAZY std::size_t block_bytes_of(const Tensor& cache) {
    Index bytes = 0;
    for (const auto& entry : cache_in(cache).entries())
        entry->for_each_plan(
            [&](const char*, const Plan<>& plan) { bytes = std::max(bytes, plan.layout().block_bytes); });
    return to_size(bytes);
}
NABLA_COMPILED_ONCE(std::size_t block_bytes_of(const Tensor&));

} // namespace nabla::detail
