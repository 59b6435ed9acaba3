// All that a function uses of the world around it while `compile` traces it. What is still there when the function has
// returned becomes an assumption of the trace.
#pragma once

#include "../assumptions.hpp"

namespace nabla::detail {

template <class = void>
class OutsideUses {
public:
    /// For an object that calls `note_change`, or an address with a tag.
    void add_object(const void* object) { entry_for(address_key(object)).is_alive = true; }

    /// `mode` is null unless the function has asked for it.
    void add_module(const nn::Module& module, const bool* mode) {
        Entry& entry = entry_for(address_key(&module));
        entry.is_alive = true;
        entry.module = &module;
        if (mode != nullptr) entry.mode = mode;
    }

    /// What the function computes from constants need not be watched, since those are.
    void add_computed(const Tensor& x) { entry_for(key_of(x)).is_computed = true; }

    void add_tensor(const Tensor& x) {
        if (!x.defined() || body(x).is_placeholder) return;
        Entry& entry = entry_for(key_of(x));
        if (entry.is_computed) return;
        entry.is_alive = true;
        entry.tensor = x;
    }

    /// The function has destroyed the object, or replaced it.
    void forget(const void* object) {
        if (Entry* const entry = find(address_key(object))) *entry = {};
    }

    /// A handle that held `old` holds `fresh` now. It is a local variable, or else state that the function updates,
    /// which shows when the function has returned. This allocates nothing, since an assignment cannot fail.
    void note_update(const Body& old, const Tensor& fresh) {
        Entry* const before = find(address_key(&old));
        if (!before || !fresh.defined() || body(fresh).is_placeholder || &body(fresh) == &old) return;
        Entry* const after = find(key_of(fresh));
        if (!body(fresh).owners.is_one() && !(after && after->is_computed)) return; // the function has not made it
        before->is_replaced = true;
        // With only us and the handle that drops it, it will not outlive the function.
        if (Access::body(before->update) == &old && old.owners.count() == 2) before->update.close();
        (after ? after : before)->update = fresh;
    }

    /// Ends the trace. A tensor that only we hold was made by the function, and so cannot be replaced.
    void assume_all(Trace& trace) {
        Assumptions<>& assumptions = Assumptions<>::of(trace);
        const bool has_state = an_update_survives(trace);
        if (has_state) assumptions.expire();
        for (Entry& entry : entries_) {
            entry.update.close();
            if (has_state && entry.is_replaced && entry.tensor.defined()) make_traces_stale(key_of(entry.tensor));
        }
        for (ValueId id = 0; id < trace.values.size(); ++id) {
            if (!trace.is_constant(id) || !trace[id].defined()) continue;
            forget(&body(trace[id]));
            if (body(trace[id]).owners.is_one()) continue;
            const Tensor x = trace[id];
            assumptions.assume_unchanged(key_of(x), x);
            // A header of its own, so that it counts as no change when a pass or the holder of a result replaces it.
            trace.values[id] = {view(x, shape_of(x), body(x).strides), Value::Source::Constant};
        }
        for (std::size_t i = 0; i < entries_.size(); ++i) {
            const Entry& entry = entries_[i];
            if (!entry.is_alive || (entry.tensor.defined() && body(entry.tensor).owners.is_one())) continue;
            assumptions.assume_unchanged(keys_[i], entry.tensor);
            if (entry.mode) assumptions.assume_mode(*entry.mode);
            if (entry.module) assumptions.assume_buffers(*entry.module);
        }
        assumptions.start_watching();
    }

private:
    struct Entry {
        bool is_alive = false;
        bool is_computed = false;
        bool is_replaced = false;
        Tensor tensor;
        Tensor update; ///< see `note_update`
        const nn::Module* module = nullptr;
        const bool* mode = nullptr;
    };

    static const Node* key_of(const Tensor& x) { return address_key(&body(x)); }

    Entry* find(const Node* key) {
        const std::size_t number = keys_.number_of(key);
        return number == NodeSet::absent ? nullptr : &entries_[number];
    }

    Entry& entry_for(const Node* key) {
        if (Entry* const known = find(key)) return *known;
        entries_.push_back({});
        keys_.add(key);
        return entries_.back();
    }

    /// Whether one of the updates has more owners than the handles and views that we and the trace hold.
    bool an_update_survives(const Trace& trace) const {
        NodeSet bodies;
        List<int> owners;
        const auto count = [&](const Body* x) {
            const bool is_new = bodies.add(address_key(x));
            if (is_new) owners.push_back(0);
            ++owners[bodies.number_of(address_key(x))];
            return is_new;
        };
        const auto hold = [&](const Tensor& x) {
            if (x.defined() && count(&body(x)) && body(x).base) count(body(x).base);
        };
        for (ValueId id = 0; id < trace.values.size(); ++id)
            if (trace.is_constant(id)) hold(trace[id]);
        for (const Entry& entry : entries_) {
            hold(entry.tensor);
            hold(entry.update);
        }
        for (const Entry& entry : entries_)
            if (entry.update.defined() &&
                body(entry.update).owners.count() > owners[bodies.number_of(key_of(entry.update))])
                return true;
        return false;
    }

    NodeSet keys_;
    List<Entry> entries_; ///< one for each of `keys_`
};

} // namespace nabla::detail
