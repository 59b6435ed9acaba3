// Maps from names to tensors, and to text, in library memory.
#pragma once

#include "../core/list.hpp"
#include "../core/text.hpp"
#include "tensor.hpp"

namespace nabla {
namespace detail {

/// How a loader tells a map that it left a name out, and what error asking for that name is to raise.
struct Omissions {
    template <class Map>
    static void add(Map& map, std::string_view name, const char* error) {
        map.omitted_.push_back({name, error});
    }
};

} // namespace detail

namespace detail::bases {

/// The part of `std::map<std::string, Value>` that programs use. It is a balanced tree (Adelson-Velsky and Landis,
/// "An algorithm for the organization of information", 1962) and not a sorted array, so that references stay valid
/// while others are added, as `map["tied"] = map["weight"]` needs.
template <class Value>
class NameMap {
public:
    using key_type = Text;
    using mapped_type = Value;
    using value_type = std::pair<const Text, Value>;
    using size_type = std::size_t;

private:
    friend Omissions;

    struct Omitted {
        Text name, error;
    };

    struct Node {
        Block block;
        Node* child[2];
        Node* next; ///< in the order of the names
        int height;
        value_type entry;
    };

    template <class Entry>
    class Iterator {
    public:
        using iterator_category = std::forward_iterator_tag;
        using value_type = std::remove_const_t<Entry>;
        using difference_type = std::ptrdiff_t;
        using pointer = Entry*;
        using reference = Entry&;

        explicit Iterator(Node* node = nullptr) : node_(node) {}
        template <class Other, Require<std::is_same_v<const Other, Entry>> = 0>
        Iterator(const Iterator<Other>& other) : node_(other.node_) {}

        Entry& operator*() const { return node_->entry; }
        Entry* operator->() const { return &node_->entry; }
        Iterator& operator++() { return *this = Iterator(node_->next); }
        Iterator operator++(int) { return Iterator(std::exchange(node_, node_->next)); }
        friend bool operator==(const Iterator& a, const Iterator& b) { return a.node_ == b.node_; }
        friend bool operator!=(const Iterator& a, const Iterator& b) { return a.node_ != b.node_; }

    private:
        friend class NameMap;
        template <class>
        friend class Iterator;
        Node* node_;
    };

    /// Any map with text for keys. Asking for no type by name spares every program the inclusion of <map>.
    template <class Map>
    using Foreign = Require<!std::is_base_of_v<NameMap, Map> && is_text<typename Map::key_type> &&
                            std::is_convertible_v<typename Map::mapped_type, Value>>;

public:
    using iterator = Iterator<value_type>;
    using const_iterator = Iterator<const value_type>;
    using Item = std::pair<std::string_view, Value>;

    NameMap() = default;
    NameMap(std::initializer_list<Item> items) : NameMap() { insert(items.begin(), items.end()); }
    NameMap(const NameMap& other) : NameMap() {
        insert(other.begin(), other.end());
        omitted_ = other.omitted_;
    }
    NameMap(NameMap&& other) noexcept { swap(other); }

    template <class Map, Foreign<Map> = 0>
    NameMap(const Map& map) : NameMap() {
        insert(map.begin(), map.end());
    }

    NameMap& operator=(const NameMap& other) { return *this = NameMap(other); } // NOLINT(*-assign*)
    NameMap& operator=(NameMap&& source) noexcept {
        NameMap other(std::move(source));
        swap(other);
        return *this;
    }

    ~NameMap() { clear(); }

    template <class Map, Foreign<Map> = 0>
    operator Map() const {
        std::remove_const_t<Map> map;
        for (const value_type& entry : *this) map.emplace(std::string_view(entry.first), entry.second);
        return map;
    }

    std::size_t size() const { return size_; }
    bool empty() const { return size_ == 0; }
    iterator begin() { return iterator(first_); }
    iterator end() { return iterator(); }
    const_iterator begin() const { return const_iterator(first_); }
    const_iterator end() const { return const_iterator(); }
    const_iterator cbegin() const { return begin(); }
    const_iterator cend() const { return end(); }

    iterator find(std::string_view name) { return iterator(node_named(name)); }
    const_iterator find(std::string_view name) const { return const_iterator(node_named(name)); }
    iterator lower_bound(std::string_view name) { return iterator(link_to(name)); }
    const_iterator lower_bound(std::string_view name) const { return const_iterator(link_to(name)); }
    bool contains(std::string_view name) const { return node_named(name) != nullptr; }
    std::size_t count(std::string_view name) const { return contains(name) ? 1 : 0; }

    /// A name that is not there is an Error.
    Value& at(std::string_view name) & { return existing(name); }
    const Value& at(std::string_view name) const& { return existing(name); }
    Value at(std::string_view name) && { return existing(name); }

    /// Adds a name that is not there, as `std::map` does. On a constant or temporary map it is `at`, and so it is for a
    /// name that a loader left out.
    Value& operator[](std::string_view name) & {
        if (!omitted_.empty() && !contains(name)) raise_if_omitted(name);
        return emplace(name, Value()).first->second;
    }
    const Value& operator[](std::string_view name) const& { return existing(name); }
    Value operator[](std::string_view name) && { return existing(name); }

    /// Leaves a name that is already there as it is, and then gives false.
    NABLA_NOINLINE std::pair<iterator, bool> emplace(std::string_view name, Value value) {
        Node*& link = link_to(name);
        if (link && link->entry.first == name) return {iterator(link), false};
        Text key(name);
        Block block(sizeof(Node));
        void* const place = block.data();
        Node* const node = new (place) Node{std::move(block), {}, link, 1, {std::move(key), std::move(value)}};
        link = node;
        root_ = with(root_, node);
        ++size_;
        return {iterator(node), true};
    }
    std::pair<iterator, bool> try_emplace(std::string_view name, Value value) {
        return emplace(name, std::move(value));
    }
    std::pair<iterator, bool> insert(const Item& item) { return emplace(item.first, item.second); }
    std::pair<iterator, bool> insert_or_assign(std::string_view name, Value value) {
        const std::pair<iterator, bool> result = emplace(name, Value());
        result.first->second = std::move(value);
        return result;
    }
    template <class Input>
    void insert(Input first, Input last) {
        for (; first != last; ++first) emplace(first->first, first->second);
    }

    /// Moves over the entries whose names are not here yet. The others stay in `source`.
    void merge(NameMap& source) {
        for (auto entry = source.begin(); entry != source.end();)
            entry = emplace(entry->first, entry->second).second ? source.erase(entry) : std::next(entry);
        if (&source != this)
            for (const Omitted& omitted : source.omitted_) omitted_.push_back(omitted);
    }
    void merge(NameMap&& source) { merge(source); }

    std::size_t erase(std::string_view name) {
        Node* const node = node_named(name);
        if (node) erase(const_iterator(node));
        return node ? 1 : 0;
    }

    /// Gives the entry after the erased one.
    iterator erase(const_iterator position) {
        Node* const node = position.node_;
        if (!node) fail<Error>("erase: the iterator is end()");
        Node* const next = link_to(node->entry.first) = node->next;
        root_ = without(root_, node);
        --size_;
        destroy(node);
        return iterator(next);
    }

    NABLA_NOINLINE void clear() {
        while (first_) destroy(std::exchange(first_, first_->next));
        root_ = nullptr;
        size_ = 0;
        omitted_.clear();
    }

    void swap(NameMap& other) noexcept {
        std::swap(root_, other.root_);
        std::swap(first_, other.first_);
        std::swap(size_, other.size_);
        std::swap(omitted_, other.omitted_);
    }

private:
    /// The link of the ordered list that leads to the first name that is not below this one.
    NABLA_NOINLINE Node*& link_to(std::string_view name) const {
        Node** link = const_cast<Node**>(&first_);
        for (Node* node = root_; node;) {
            const bool is_below = node->entry.first < name;
            if (is_below) link = &node->next;
            node = node->child[is_below];
        }
        return *link;
    }

    Node* node_named(std::string_view name) const {
        Node* const node = link_to(name);
        return node && node->entry.first == name ? node : nullptr;
    }

    NABLA_COLD void raise_if_omitted(std::string_view name) const {
        for (const Omitted& omitted : omitted_)
            if (omitted.name == name) raise_error<IoError>(omitted.error.c_str());
    }

    Value& existing(std::string_view name) const {
        Node* const node = node_named(name);
        if (!node) raise_if_omitted(name);
        if (!node) fail<Error>("at: none of the map's ", size_, " names is \"", name, "\"");
        return node->entry.second;
    }

    static int height(const Node* tree) { return tree ? tree->height : 0; }
    static void measure(Node* tree) { tree->height = 1 + std::max(height(tree->child[0]), height(tree->child[1])); }

    /// Makes the child on this side the root.
    static Node* rotated(Node* tree, bool side) {
        Node* const top = tree->child[side];
        tree->child[side] = std::exchange(top->child[!side], tree);
        measure(tree);
        measure(top);
        return top;
    }

    static Node* balanced(Node* tree) {
        measure(tree);
        const bool side = height(tree->child[1]) > height(tree->child[0]);
        Node*& taller = tree->child[side];
        if (!taller || taller->height - height(tree->child[!side]) < 2) return tree;
        if (height(taller->child[!side]) > height(taller->child[side])) taller = rotated(taller, !side);
        return rotated(tree, side);
    }

    static Node* with(Node* tree, Node* node) {
        if (!tree) return node;
        Node*& branch = tree->child[tree->entry.first < node->entry.first];
        branch = with(branch, node);
        return balanced(tree);
    }

    static Node* without(Node* tree, Node* node) {
        if (tree != node) {
            Node*& branch = tree->child[tree->entry.first < node->entry.first];
            branch = without(branch, node);
            return balanced(tree);
        }
        if (!node->child[1]) return node->child[0];
        Node* const heir = node->next;
        heir->child[1] = without(node->child[1], heir);
        heir->child[0] = node->child[0];
        return balanced(heir);
    }

    Node* root_ = nullptr;
    Node* first_ = nullptr;
    std::size_t size_ = 0;
    List<Omitted> omitted_;
};

} // namespace detail::bases

/// What `state_dict()` and the loaders return. It is used like `std::map<std::string, Tensor>`, and converts to and
/// from that and `std::unordered_map`, but lives in library memory, so it works inside an Arena and without a heap.
using TensorMap = detail::bases::NameMap<Tensor>;

/// The same for `std::map<std::string, std::string>`: the metadata of a safetensors file.
using TextMap = detail::bases::NameMap<detail::Text>;

} // namespace nabla
