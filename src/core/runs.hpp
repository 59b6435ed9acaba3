// Slabs of memory, cut into runs. Free runs are listed by size and join their neighbours (the segregated fits and
// boundary tags of Wilson et al., "Dynamic storage allocation: a survey and critical review", 1995).
#pragma once

#include "config.hpp"

namespace nabla::detail {

/// Of a number above zero.
inline std::size_t floor_log2(std::size_t number) {
#ifdef __GNUC__
    return static_cast<std::size_t>(63 ^ __builtin_clzll(number));
#else
    std::size_t log2 = 0;
    while (number >>= 1) ++log2;
    return log2;
#endif
}

/// `Self` derives from this.
template <class Self>
struct SlabRun {
    std::size_t bytes = 0;
    Self* before = nullptr; ///< in the slab
    Self* after = nullptr;
    Self* next_free = nullptr;
    Self** free_link = nullptr; ///< what points to this run in its list

    bool is_free() const { return free_link != nullptr; }
    bool is_whole_slab() const { return !before && !after; }
};

template <class R>
class FreeRuns {
public:
    /// Any run of a higher class fits, so the search of a class can be cut short.
    R* find(std::size_t bytes) const {
        for (std::size_t number = size_class(bytes); number < std::size(lists_); ++number) {
            R *best = nullptr, *run = lists_[number];
            for (int tries = 0; run && tries < 16; ++tries, run = run->next_free)
                if (run->bytes >= bytes && (!best || run->bytes < best->bytes)) best = run;
            if (best) return best;
        }
        return nullptr;
    }

    void add(R* run) {
        run->free_link = &lists_[size_class(run->bytes)];
        run->next_free = std::exchange(*run->free_link, run);
        if (run->next_free) run->next_free->free_link = &run->next_free;
    }

    static void remove(R* run) {
        if (run->next_free) run->next_free->free_link = run->free_link;
        *std::exchange(run->free_link, nullptr) = run->next_free;
    }

    /// Leaves `bytes` to a run that is not free, and lists the others as `rest`.
    void split(R* run, std::size_t bytes, R* rest) {
        rest->bytes = std::exchange(run->bytes, bytes) - bytes;
        rest->before = run;
        rest->after = std::exchange(run->after, rest);
        if (rest->after) rest->after->before = rest;
        add(rest);
    }

    /// Frees a run. `absorbed(by, next)` hears of each run that ends by joining the one before it.
    template <class Function>
    void join_and_add(R* run, const Function& absorbed) {
        const auto absorb_next = [&](R* first, R* listed) {
            remove(listed);
            R* const next = first->after;
            first->bytes += next->bytes;
            first->after = next->after;
            if (first->after) first->after->before = first;
            absorbed(first, next);
            return first;
        };
        if (run->after && run->after->is_free()) absorb_next(run, run->after);
        add(run->before && run->before->is_free() ? absorb_next(run->before, run->before) : run);
    }

    /// The function may remove its run.
    template <class Function>
    void for_each(const Function& function) {
        for (R* run : lists_)
            while (run) function(std::exchange(run, run->next_free));
    }

private:
    static std::size_t size_class(std::size_t bytes) { return floor_log2(bytes | 1); }

    R* lists_[8 * sizeof(std::size_t)] = {};
};

} // namespace nabla::detail
