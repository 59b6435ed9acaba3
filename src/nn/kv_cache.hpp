// The keys and values of the tokens so far, for decoding one token after another.
//
// A Tensor never changes under its holder, and yet `append` writes into a buffer of which views are alive. That is
// sound because a view ends where the cache ended when it was made, and `append` writes only beyond that. So two
// caches never share a buffer, and a cache that is cut short leaves its buffer to the views that remain.
#pragma once

#include "../autodiff/var.hpp"
#include "../ops/pieces.hpp"

namespace nabla {
namespace nn {

/// What `KVCache::append` gives: all that the cache holds, as views.
struct KeysAndValues {
    Tensor keys;
    Tensor values;
};

} // namespace nn

namespace detail::bases {

template <class = void>
class KeyValueCache {
public:
    /// Room for `capacity` tokens is taken at the first `append`, which also fixes the shapes, dtypes and device.
    explicit KeyValueCache(Integer capacity) : capacity_(capacity) {
        if (capacity < 1) fail<ShapeError>("KVCache: the capacity must be positive, not ", capacity.value);
    }

    KeyValueCache(const KeyValueCache& other) : capacity_(other.capacity_) {
        const Call call("KVCache");
        other.note_use();
        if (other.buffers_.keys.defined()) buffers_ = other.copy_of_first(other.length_);
        length_ = other.length_;
    }
    KeyValueCache(KeyValueCache&& other) noexcept
        : buffers_(std::move(other.buffers_)), capacity_(other.capacity_), length_(std::exchange(other.length_, 0)) {
        note_change(&other);
    }
    KeyValueCache& operator=(const KeyValueCache& other) { return *this = KeyValueCache(other); } // NOLINT(*-assign*)
    KeyValueCache& operator=(KeyValueCache&& other) noexcept {
        note_change(this);
        note_change(&other);
        buffers_ = std::move(other.buffers_);
        capacity_ = other.capacity_;
        length_ = std::exchange(other.length_, 0);
        return *this;
    }
    ~KeyValueCache() { note_change(this); }

    /// The number of tokens that it holds, which is also the position of the next.
    [[nodiscard]] std::int64_t length() const {
        note_use();
        return length_;
    }
    [[nodiscard]] std::int64_t capacity() const { return capacity_; }

    /// Views, which keep their values whatever becomes of the cache. They are undefined before the first `append`.
    [[nodiscard]] Tensor keys() const { return tokens(buffers_.keys, 0, length()); }
    [[nodiscard]] Tensor values() const { return tokens(buffers_.values, 0, length()); }

    /// Adds keys (..., tokens, depth) and values (..., tokens, width). It copies only these.
    nn::KeysAndValues append(const Var& new_keys, const Var& new_values) {
        const Call call("KVCache::append", new_keys, new_values);
        if (is_recording && (new_keys.requires_grad() || new_values.requires_grad()))
            fail<Error>("a cache passes no gradient on; decode under NoGrad, or append detach() of each");
        const Tensor &k = value_of(new_keys), &v = value_of(new_values);
        refuse_in_trace("KVCache::append", body(k).is_placeholder ? &k : &v);
        if (k.rank() < 2 || v.rank() < 2 || shape_of(k)[-2] != shape_of(v)[-2])
            fail<ShapeError>("the keys and values must be (..., tokens, depth) and (..., tokens, width)");
        const Index count = shape_of(k)[-2];
        if (count > capacity_ - length_)
            fail<ShapeError>("the cache is full: it holds ", length_, " of ", capacity_, " tokens, and is given ",
                             count);

        nn::KeysAndValues buffers{buffer_for(k, buffers_.keys), buffer_for(v, buffers_.values)};
        overwrite(tokens(buffers.keys, length_, count), k);
        overwrite(tokens(buffers.values, length_, count), v);
        nn::KeysAndValues all{tokens(buffers.keys, 0, length_ + count), tokens(buffers.values, 0, length_ + count)};
        note_change(this);
        buffers_ = std::move(buffers);
        length_ += count;
        return all;
    }

    /// Keeps the first `length` tokens. They are copied only if a view is alive.
    void truncate(Integer length) {
        const Call call("KVCache::truncate");
        if (length < 0 || length > length_) fail<ShapeError>("cannot keep ", length.value, " of ", length_, " tokens");
        refuse_in_trace("KVCache::truncate");
        if (length == length_) return;
        note_change(this);
        if (!is_writable(buffers_.keys) || !is_writable(buffers_.values)) buffers_ = copy_of_first(length);
        length_ = length;
    }

    /// Starts afresh, so the next keys and values may have other shapes.
    void clear() {
        refuse_in_trace("KVCache::clear");
        *this = KeyValueCache(capacity_);
    }

private:
    void note_use() const {
        if (Surroundings* const around = Surroundings::current()) around->uses_object(this);
    }

    static Tensor tokens(const Tensor& buffer, Index first, Index count) {
        if (!buffer.defined()) return {};
        const Body& b = body(buffer);
        return view(buffer, b.shape.with(-2, count), b.strides, first * b.strides[-2]);
    }

    /// `buffer` if `x` fits it, or a new one if it is undefined.
    Tensor buffer_for(const Tensor& x, const Tensor& buffer) const {
        const Dims extents = shape_of(x).with(-2, capacity_);
        if (!buffer.defined()) return uninitialized(extents, body(x).dtype, device_of(x));
        require_one_device(x, buffer);
        if (extents != shape_of(buffer))
            fail<ShapeError>(shape_of(x), " does not continue the cache's ", shape_of(buffer).with(-2, length_));
        if (body(x).dtype != body(buffer).dtype)
            fail<DTypeError>("the cache holds ", body(buffer).dtype, ", not ", body(x).dtype);
        return buffer;
    }

    nn::KeysAndValues copy_of_first(Index count) const {
        const auto copy = [&](const Tensor& buffer) {
            Tensor fresh = buffer_for(buffer, {});
            overwrite(tokens(fresh, 0, count), tokens(buffer, 0, count));
            return fresh;
        };
        return {copy(buffers_.keys), copy(buffers_.values)};
    }

    nn::KeysAndValues buffers_;
    Index capacity_;
    Index length_ = 0;
};

} // namespace detail::bases

namespace nn {

using KVCache = detail::bases::KeyValueCache<>;

} // namespace nn
} // namespace nabla
