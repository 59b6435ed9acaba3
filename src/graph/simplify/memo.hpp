// Finding work that has been done before (Cocke and Schwartz's value numbering, 1970).
#pragma once

#include "../trace.hpp"

namespace nabla::detail {

/// A hash table from lists of integers to numbers. A key is spelled out with `add`, and ended by `find_or_keep`.
template <class = void>
class Memo {
public:
    /// It is fast for up to about `expected` keys.
    explicit Memo(std::size_t expected) : buckets_(repeated(expected + 1, no_value)) {}

    NABLA_NOINLINE void add(std::uint64_t part) { parts_.push_back(part); }

    void add(const Dims& dims) {
        add(dims.size());
        for (const Index x : dims) add(static_cast<std::uint64_t>(x));
    }

    void add(Bytes bytes) {
        add(bytes.size);
        for (std::size_t done = 0; done < bytes.size; done += 8) {
            std::uint64_t part = 0;
            std::memcpy(&part, static_cast<const char*>(bytes.data) + done,
                        std::min<std::size_t>(8, bytes.size - done));
            add(part);
        }
    }

    /// The number that was kept for this key. If there is none, `number` is kept and returned.
    NABLA_NOINLINE std::size_t find_or_keep(std::size_t number) {
        const std::size_t start = entries_.empty() ? 0 : entries_.back().end;
        const std::uint64_t* const key = parts_.begin() + start;
        const std::uint64_t* const key_end = parts_.end();
        std::uint64_t hash = 0;
        for (const std::uint64_t* part = key; part != key_end; ++part)
            hash = (hash ^ hash >> 29 ^ *part) * 0x9E3779B97F4A7C15ULL;
        std::size_t& bucket = buckets_[static_cast<std::size_t>(hash >> 32) % buckets_.size()];
        for (std::size_t at = bucket; at != no_value; at = entries_[at].next) {
            const Entry& entry = entries_[at];
            if (!std::equal(key, key_end, parts_.begin() + entry.start, parts_.begin() + entry.end)) continue;
            while (parts_.size() > start) parts_.pop_back();
            return entry.number;
        }
        entries_.push_back({start, parts_.size(), number, bucket});
        bucket = entries_.size() - 1;
        return number;
    }

private:
    struct Entry {
        std::size_t start, end; ///< of its key in `parts_`
        std::size_t number;
        std::size_t next; ///< in its bucket
    };

    List<std::size_t> buckets_;
    List<Entry> entries_;
    List<std::uint64_t> parts_;
};

} // namespace nabla::detail
