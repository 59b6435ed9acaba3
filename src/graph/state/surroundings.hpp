// The side of tracing that is not about operations: what the function uses of the world around it, and does to it.
//
// Under `compile`, all that it uses becomes an assumption of the trace, and what it writes becomes an output. Under
// `vmap` it runs once for all samples, so it may not write to what they share.
#pragma once

#include "../../ops/joining.hpp"
#include "draws.hpp"
#include "uses.hpp"

namespace nabla::detail {

/// Whether a trace is used at once, as by `vmap`, or kept for later calls, as by `compile`. One that is kept cannot
/// take the present value of a leaf for granted.
enum class Replayed : std::uint8_t {
    Once,          ///< for the rows of a Jacobian, which share the function's draws and writes
    ForEachSample, ///< by `vmap`
    Often,
};

template <class = void>
class NABLA_TAG TracedSurroundings : public Tracer, public Surroundings {
public:
    /// Ends a trace for `vmap`. For each generator that the function drew from, the trace has a further argument, and
    /// this gives its batch. The generator moves on as after a loop over the samples.
    List<Tensor> starts_of_samples(Index count) {
        const Override<Tracer*> outside(Tracer::current, outer);
        const CallSite site(transform_);
        const Shape shape(count);
        List<Tensor> starts;
        for (const std::size_t number : drawn_) {
            const Generator& generator = generators_.all[number];
            Node* const stream = Access::node(generator.stream);
            DrawRequest request{DrawRequest::Kind::Positions, shape, DType::I64};
            request.low = static_cast<Index>(generator.offset);
            request.stream = stream;
            StreamPosition of_layer = generator.initial;
            StreamPosition& position = stream ? of_layer : *generator.position;
            starts.push_back({});
            if (traces_draw_for(outer, position, request, starts.back())) continue;
            starts.back() = draw_from(position, request);
            if (stream) move_stream(*stream, position);
        }
        return starts;
    }

protected:
    TracedSurroundings(const char* transform, Replayed replayed) : transform_(transform), replayed_(replayed) {
        static constexpr TraceWatch watch{hear_change, hear_assignment, hear_write, handles_of_traces<>};
        TraceWatch::installed.store(&watch);
        surroundings = this;
    }

    /// After an error, nothing outside the function is to hold a placeholder or to have moved.
    ~TracedSurroundings() {
        surroundings = enclosing_;
        if (is_finished_) return;
        generators_.rewind();
        for (OwnLeaf& own : own_leaves_)
            if (own.before.defined() && own.node->handles.load() > 0) own.node->value = std::move(own.before);
    }

    /// A further argument, for where a generator stands at the start of each sample.
    virtual Tensor start_of_sample() = 0;

    /// A write has put `fresh` in the place of `old`.
    virtual void replaced(const Body& old, const Tensor& fresh) = 0;

    /// `+=` or its kin are about to replace this value of a Var.
    virtual void updates(const Tensor& x) = 0;

    struct OwnLeaf {
        Node* node = nullptr;
        GradFn holder = {};
        Tensor before = {}; ///< its last value with elements, if the function has written to it
    };

    bool is_own(const Node* leaf) const { return own_.contains(leaf); }
    bool is_kept() const { return replayed_ == Replayed::Often; }

    void made_leaf(Node& leaf) override {
        own_leaves_.push_back({&leaf, Access::grad_fn<GradFn>(&leaf)});
        own_.add(&leaf);
        Tracer::made_leaf(leaf);
    }

    /// A leaf of which no tracer or observer hears.
    static Var private_leaf(const Tensor& value) {
        Node* const leaf = new_node(value);
        leaf->requires_grad = false;
        leaf->value = value;
        return Access::var<Var>(Tensor(), leaf);
    }

    void reads(const Tensor& x) override {
        if (enclosing_) enclosing_->reads(x);
        if (is_kept()) uses_.add_tensor(x);
    }

    /// Gives each generator that outlives the function its new position. Under `compile` that is a write to a leaf.
    void finish_generators(Trace& trace) {
        for (std::size_t number = 0; number < generators_.all.size(); ++number) {
            const Generator generator = generators_.all[number];
            const bool is_alive = generator.position || Access::node(generator.stream);
            const bool is_seeded = generator.source == Generators<>::seeded;
            if (!is_alive && generator.start.defined())
                fail<Error>("the function destroys a Random from outside, after it has drawn from that");
            if (!is_alive || (generator.source == number && generator.offset == 0)) continue;
            if (!is_kept()) {
                if (generator.source != number && (!is_seeded || generator.start.defined()))
                    fail<Error>("the function assigns to a Random that all samples share; make one inside it instead");
                continue;
            }
            if (generator.is_own) Assumptions<>::of(trace).expire(); // next time it is one from outside
            if (generator.is_own && is_seeded) continue;
            const Shape one;
            Tensor end = is_seeded ? stream_tensor(*generator.position)
                                   : draw_from(start_of(generator.source), generator.offset,
                                               {DrawRequest::Kind::Positions, one, DType::I64});
            value_of_leaf(leaf_of(number)) = std::move(end);
        }
        for (Generator& generator : generators_.all) generator.start.close();
    }

    /// The generator for which a captured leaf stands, or null.
    StreamPosition* generator_behind(const Node* leaf) const {
        const std::size_t number = generator_leaves_.number_of(leaf);
        return number == NodeSet::absent ? nullptr : generators_.all[leaf_owners_[number]].position;
    }

    /// Ends a trace that is kept. The call that follows moves the generators.
    void assume_all(Trace& trace) {
        const Override<Tracer*> unheard(Tracer::current, nullptr);
        uses_.assume_all(trace);
        generators_.rewind();
    }

    OutsideUses<> uses_; ///< empty unless the trace is kept
    const char* transform_;
    Replayed replayed_;
    List<OwnLeaf> own_leaves_; ///< those that the function has made
    bool is_finished_ = false;

private:
    using Generator = Generators<>::Generator;

    static TracedSurroundings* innermost() { return static_cast<TracedSurroundings*>(Surroundings::current()); }

    static void hear_change(const void* object) {
        for (TracedSurroundings* trace = innermost(); trace; trace = trace->enclosing_) {
            trace->generators_.forget(object);
            trace->uses_.forget(object);
        }
        make_traces_stale(address_key(object));
    }

    /// The library assigns only to Vars of its own. What a compiled function assigns to is taken to be its own too.
    static void hear_assignment(const Var& target, const Var* source) {
        if (CallSite::current && source) return;
        bool is_compiling = false;
        for (TracedSurroundings* trace = innermost(); trace; trace = trace->enclosing_) {
            if (!source) trace->updates(Access::own_value(target));
            is_compiling |= trace->is_kept();
        }
        if (!is_compiling) note_replacement(target, source);
    }

    /// A Tensor does not know whether it is a module's buffer, so any may be one as long as the user has modules.
    static void hear_write(const Body& old, const Tensor* fresh) {
        if (user_modules.load() == 0) return;
        bool is_compiling = false;
        for (TracedSurroundings* trace = innermost(); trace; trace = trace->enclosing_) {
            if (fresh) trace->uses_.note_update(old, *fresh);
            is_compiling |= trace->is_kept();
        }
        if (!is_compiling && !CallSite::current) make_traces_stale(address_key(&old));
    }

    void uses_module(const nn::Module& module, const bool* mode) override {
        if (enclosing_) enclosing_->uses_module(module, mode);
        if (is_kept()) uses_.add_module(module, mode);
    }

    void uses_object(const void* object) override {
        if (enclosing_) enclosing_->uses_object(object);
        if (is_kept()) uses_.add_object(object);
    }

    void uses_handle(const Var& handle) override { uses_object(address_key(&Access::own_value(handle), handle_tag)); }

    // A trace around ours hears of a Random from outside when ours ends, and at once of one from a seed.

    void made_stream(StreamPosition& made, const StreamPosition* original) override {
        const bool passes = replayed_ == Replayed::Once || generators_.made(made, original);
        if (passes && enclosing_) enclosing_->made_stream(made, original);
    }

    void assigns_stream(StreamPosition& target, const StreamPosition& source) override {
        const bool passes = replayed_ == Replayed::Once || generators_.assign(target, source);
        if (passes && enclosing_) enclosing_->assigns_stream(target, source);
    }

    bool repeats_draw(StreamPosition& position) override { return outer && outer->repeats_draw(position); }

    static bool traces_draw_for(Tracer* tracer, StreamPosition& position, const DrawRequest& request, Tensor& y) {
        return tracer && tracer->traces_draw(position, request, y);
    }

    bool traces_draw(StreamPosition& position, const DrawRequest& request, Tensor& y) override {
        if (replayed_ != Replayed::Once && !is_own(request.stream)) {
            const std::size_t number = generators_.number_of(position, request.stream);
            if (const std::size_t source = generators_.all[number].source; source != Generators<>::seeded) {
                y = draw_from(start_of(source), generators_.all[number].offset, request);
                generators_.all[number].offset += RandomDraw::length_of(request);
                return true;
            }
        }
        if (traces_draw_for(outer, position, request, y)) return true;
        if (!request.operand || !body(*request.operand).is_placeholder) return false;
        y = draw_from(position, request);
        return true;
    }

    Node& leaf_of(std::size_t number) {
        Generator& generator = generators_.all[number];
        if (Node* const stream = Access::node(generator.stream)) return *stream;
        if (!Access::node(generator.leaf)) {
            generator.leaf = private_leaf(stream_tensor(generator.initial));
            leaf_owners_.push_back(number);
            generator_leaves_.add(Access::node(generator.leaf));
        }
        return *Access::node(generator.leaf);
    }

    Tensor start_of(std::size_t number) {
        if (!generators_.all[number].start.defined()) {
            generators_.all[number].start = is_kept() ? value_of_leaf(leaf_of(number)) : start_of_sample();
            drawn_.push_back(number);
        }
        return generators_.all[number].start;
    }

    void refuse(const char* call, const Tensor* operand) override {
        if (enclosing_) enclosing_->refuse(call, operand);
        if (!is_kept() && !(operand && operand->defined() && body(*operand).is_placeholder)) return;
        const CallSite site(call);
        const std::string_view name = call;
        if (name == "backward" || name == "grad" || name == "has_grad")
            fail<Error>("under ", transform_, " no gradient is stored in a Var or read from one; ",
                        "return grad(y, inputs) from the function, or call backward() on its result");
        fail<Error>("under ", transform_, " it would happen only once, while the function is traced; ",
                    "call it outside the function");
    }

    Tensor& leaf_to_write(Node& leaf) override {
        if (is_own(&leaf)) {
            if (!body(leaf.value).is_placeholder) own_leaves_[own_.number_of(&leaf)].before = leaf.value;
        } else if (replayed_ == Replayed::ForEachSample) {
            fail<Error>("under vmap it would write to a leaf that all samples share; return the value instead, ",
                        "and call eval() on a batch norm");
        }
        return enclosing_ ? enclosing_->leaf_to_write(leaf) : value_of_leaf(leaf);
    }

    Tensor storable(const Tensor& x, const Node& leaf) override {
        return x.dtype(leaf.dtype).on(leaf.device).contiguous();
    }

    Tensor with_slice(const Tensor& whole, int axis, Index first, const Tensor& values) override {
        const Shape& shape = shape_of(whole);
        const Index length = shape_of(values)[axis], end = first + length;
        const Tensor middle = values.dtype(whole.dtype()).broadcast_to(shape.with(axis, length));
        return in_place_of(
            whole, concat({whole.narrow(axis, 0, first), middle, whole.narrow(axis, end, shape[axis] - end)}, axis));
    }

    Tensor with_number(const Tensor& whole, const Dims& position, const Scalar& value) override {
        const Shape& shape = shape_of(whole);
        Index first = 0;
        for (int axis = 0; axis < position.rank(); ++axis)
            first = first * shape[axis] + resolve_index(position[axis], shape, axis);
        const Index count = extent_of(shape, position.rank(), shape.rank());
        const Tensor values = filled(Shape(count), value, whole.dtype(), device_of(whole));
        return in_place_of(whole, with_slice(whole.flatten(), 0, first * count, values).reshape(shape));
    }

    Tensor in_place_of(const Tensor& old, Tensor fresh) {
        for (TracedSurroundings* trace = this; trace; trace = trace->enclosing_) trace->replaced(body(old), fresh);
        return fresh;
    }

    TracedSurroundings* const enclosing_ = static_cast<TracedSurroundings*>(surroundings);
    NodeSet own_; ///< numbers `own_leaves_`
    Generators<> generators_;
    List<std::size_t> drawn_; ///< the generators that have a `start`, in the order in which they got it
    NodeSet generator_leaves_;
    List<std::size_t> leaf_owners_; ///< for each of `generator_leaves_`, the number of its generator
};

} // namespace nabla::detail
