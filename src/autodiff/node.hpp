// The tape. Each operation on a Var that needs a gradient leaves a Node, which points to the nodes of its inputs and
// holds the rule that sends a gradient back to them. Nodes are counted, so a graph dies with its last handle.
#pragma once

#include "glimpse.hpp"

namespace nabla::detail {

class Step;

/// A gradient rule: any function of a `Step&`. It is what std::function would be, but in library memory.
class Rule {
public:
    Rule() = default;

    template <class Function>
    static Rule of(Function function) {
        static_assert(alignof(Function) <= alignment);
        Rule rule;
        rule.closure_ = Block(sizeof(Function));
        new (rule.closure_.data()) Function(std::move(function));
        rule.run_ = [](void* closure, Step& step) { (*static_cast<Function*>(closure))(step); };
        rule.destroy_ = [](void* closure) { static_cast<Function*>(closure)->~Function(); };
        return rule;
    }

    Rule(Rule&& other) noexcept { *this = std::move(other); }
    Rule& operator=(Rule&& other) noexcept {
        std::swap(closure_, other.closure_);
        std::swap(run_, other.run_);
        std::swap(destroy_, other.destroy_);
        return *this;
    }
    ~Rule() {
        if (destroy_) destroy_(closure_.data());
    }

    void operator()(Step& step) const { run_(closure_.data(), step); }

private:
    Block closure_;
    void (*run_)(void*, Step&) = nullptr;
    void (*destroy_)(void*) = nullptr;
};

/// What a rule reads. The rest is let go as soon as the user no longer holds the node.
enum class Keep : std::uint8_t {
    Nothing,
    First, ///< the first input
    Inputs,
    Partner, ///< of the first two inputs, each for the other's gradient, as in a product
    Output,
    Both,
};

struct Node;

/// One input of a node, as it was when the operation ran: a leaf may have been given another value since.
struct Edge {
    Node* node; ///< null for a constant
    Tensor value;
    bool is_read;
    bool is_omitted = false; ///< an optional operand, such as a bias
    bool has_number = false; ///< a constant of one element is remembered for `to_dot`
    bool was_frozen = false; ///< then it gets no gradient, and what its gradient would need was not kept
    float number = 0;

    /// Where a gradient may go.
    Node* target() const { return was_frozen ? nullptr : node; }
};

/// The nodes made during one AutoDiff scope. It does not keep them alive, but they keep it alive.
struct Recording {
    Block block;
    Owners owners;
    SpinLock lock;
    Node* first = nullptr;
};

enum class NodeKind : std::uint8_t { Leaf, Operation };

NABLA_LAZY void release_handle(Node* node);

struct Node {
    Node() = default;

    Block block;
    Atomic<int> handles{1};    ///< Vars
    Atomic<int> references{1}; ///< edges and GradFns, and one for all the Vars together
    SpinLock lock;             ///< guards `grad`, `running_rules`, and dropping values and edges
    NodeKind kind = NodeKind::Leaf;
    bool requires_grad = true;
    bool output_is_read = false;
    DType dtype = DType::F32;
    Atomic<bool> is_spent{false};  ///< by `backward`, which drops the rule and the saved values but keeps the edges
    Atomic<bool> is_member{false}; ///< a leaf that a module has named as a parameter or buffer
    bool may_borrow = false;       ///< a leaf made under NoInit, which `load_state_dict` may leave in the user's memory
    Device device;
    bool is_freed = false; ///< by the end of its AutoDiff scope
    bool value_is_glimpsed = false;
    Seen gradient_seen = Seen::Not;
    std::uint8_t number_places = 0;  ///< a bit for each operand that stands in `numbers`
    int input_count = 0;             ///< the edges stand right behind the node
    std::uint16_t running_rules = 0; ///< how many passes, on any thread, are running the rule just now
    std::uint16_t clones = 0;        ///< of a dropout's stream since its last draw, so that each gets another seed
    Index depth = 0;                 ///< the longest path to a leaf
    const char* name = "leaf";
    Shape shape;
    Tensor value; ///< a leaf's current value, or the output if the rule reads it
    Tensor grad;
    Rule rule;
    Arena* home = nullptr; ///< where the gradient and later values live
    Tensor name_text;      ///< if the user chose the name
    Tensor label;
    Glimpse value_glimpse;
    Glimpse gradient_glimpse; ///< of all that `grad` does not hold
    double numbers[2] = {};   ///< the operands that were C++ numbers
    Recording* recording = nullptr;
    Node* next = nullptr;  ///< in the recording; after death, in the queue of `release`
    Node** link = nullptr; ///< what points to this node in the recording
    void (*release_handle)(Node*) = detail::release_handle<>; ///< a pointer, for the reason in core/flags.hpp

    Edge* begin() { return reinterpret_cast<Edge*>(this + 1); }
    Edge* end() { return begin() + input_count; }
    bool has_constant() {
        return std::any_of(begin(), end(), [](const Edge& edge) { return !edge.node; });
    }
};

inline NABLA_THREAD_LOCAL bool is_recording = true;
inline NABLA_THREAD_LOCAL Recording* current_recording = nullptr;
inline NABLA_THREAD_LOCAL bool is_in_custom_rule = false;
inline NABLA_THREAD_LOCAL bool is_initializing = true; ///< false under nn::NoInit

/// Hears which leaves this thread makes and computes with, even under NoGrad, and which mode its modules are in when
/// they ask. See nn/function_layer.hpp.
class LeafObserver : Pinned {
public:
    static inline NABLA_THREAD_LOCAL LeafObserver* current = nullptr;

    virtual void made(const Node& leaf) = 0;
    virtual void used(const Node& leaf) = 0;
    virtual void asked_mode(bool is_training) = 0;

protected:
    ~LeafObserver() = default;
};

inline void join_recording(Node* node, Recording* recording) {
    recording->owners.add();
    node->recording = recording;
    const Locked locked(recording->lock);
    node->link = &recording->first;
    node->next = std::exchange(recording->first, node);
    if (node->next) node->next->link = &node->next;
}

/// With the recording's lock held.
inline void unlink(Node* node) {
    if (!node->link) return;
    if (node->next) node->next->link = node->link;
    *std::exchange(node->link, nullptr) = node->next;
}

inline void release(Recording* recording) {
    if (recording->owners.remove()) destroy(recording);
}

inline void release_inputs(Node* node, int count);

/// Drops one reference. A node that dies joins a queue, which only the outermost call empties: recursion would
/// overflow the stack on a long chain.
NABLA_LAZY NABLA_NOINLINE void release(Node* node) {
    static NABLA_THREAD_LOCAL Node* dying = nullptr;
    static NABLA_THREAD_LOCAL bool is_emptying = false;
    if ((node->references -= 1) > 0) return;
    if (node->recording) {
        {
            const Locked locked(node->recording->lock);
            unlink(node);
        }
        release(node->recording);
    }
    node->next = std::exchange(dying, node);
    if (is_emptying) return;
    const Override<bool> emptying(is_emptying, true);
    while (dying) {
        Node* const dead = std::exchange(dying, dying->next);
        release_inputs(dead, dead->input_count);
        destroy(dead);
    }
}

/// Cuts a node off from the graph behind it. Nobody may look at its `count` edges any more.
inline void release_inputs(Node* node, int count) {
    while (count > 0) {
        Edge& edge = node->begin()[--count];
        if (edge.node) release(edge.node);
        edge.~Edge();
    }
    node->rule = {};
}

inline void add_handle(Node* node) {
    if ((node->handles += 1) == 1) node->references += 1;
}

/// With the node's lock held.
inline void glimpse_gradient(Node& node, const Tensor& gradient) {
    const bool fits = node.gradient_seen != Seen::TooLarge && node.gradient_glimpse.add(gradient);
    node.gradient_seen = fits ? Seen::Glimpsed : Seen::TooLarge;
}

/// Without a handle nobody can ask for the node's gradient or replace its rule, so only what the rule reads stays.
/// A leaf's value goes too, unless `to_dot` shows it: the edges that need it have their own handles to it.
template <class>
NABLA_NOINLINE void release_handle(Node* node) {
    if ((node->handles -= 1) > 0) return;
    {
        const Locked locked(node->lock);
        if (node->grad.defined()) glimpse_gradient(*node, node->grad);
        node->grad.close();
        if (node->kind == NodeKind::Leaf && node->shape.numel() > Glimpse::capacity) node->value.close();
        for (Edge& edge : *node)
            if (!edge.is_read) edge.value.close();
    }
    release(node);
}

/// A copy of a user's text, with a terminating zero.
inline Tensor copy_text(std::string_view text) {
    Tensor copy = uninitialized(text.size() + 1, DType::U8);
    *std::copy(text.begin(), text.end(), elements<char>(copy)) = '\0';
    return copy;
}

} // namespace nabla::detail
