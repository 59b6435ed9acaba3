// Makes memory run out at each allocation of a call in turn. Include it before the library.
#pragma once

namespace soak {
inline void before_allocation();
}
#define NABLA_BEFORE_ALLOCATION ::soak::before_allocation

#include "common.hpp"
#include "refusal.hpp"

#include <thread>
#include <unistd.h>

namespace soak {

/// A call, and all that it works on.
struct Trial {
    virtual ~Trial() = default;
    virtual void run() = 0;
    /// What a failed run must leave as it was.
    virtual Snapshot state() const = 0;
    /// What the user has to do before trying again.
    virtual void rewind() {}
    /// What a second try must bring about, beyond the state.
    virtual Snapshot result() const { return {}; }
};

enum Shortage {
    InSystem, ///< the cache is emptied, and the system refuses; large blocks may still come from a slab
    InArena,  ///< the arena is filled to its last byte
    InBlock,  ///< every Block fails
};

/// Lets `allowed` allocations through, and then brings about the shortage until the end of the scope.
class Countdown {
public:
    static inline Countdown* current = nullptr;
    static constexpr Int arena_bytes = 1 << 26;

    Countdown(Shortage shortage, Int allowed) : shortage_(shortage), allowed_(allowed) {
        if (allowed == 0 && shortage == InSystem) exhaust_system(); // opening a file comes before any Block
        current = this;
    }
    ~Countdown() {
        current = nullptr;
        set_system_refuses(false);
    }

    Int allocations() const { return allocations_; }

    void count() {
        if (std::this_thread::get_id() != thread_) detail::fatal("a task of the pool allocates");
        const Int number = allocations_++;
        if (number >= allowed_ && shortage_ == InBlock) detail::fail<MemoryError>("no memory for this Block");
        if (number == allowed_ && shortage_ == InSystem) exhaust_system();
        if (number == allowed_ && shortage_ == InArena) fill_arena();
    }

private:
    static void exhaust_system() {
        release_cached_memory();
        set_system_refuses(true);
    }

    void fill_arena() {
        for (Int bytes = arena_bytes / 4; bytes >= 64; bytes /= 8) {
            try {
                for (;;) ballast_.emplace_back(bytes);
            } catch (const MemoryError&) { // on to the smaller gaps
            }
        }
    }

    Shortage shortage_;
    Int allowed_;
    Int allocations_ = 0;
    std::thread::id thread_ = std::this_thread::get_id();
    std::vector<detail::Block> ballast_;
};

inline void before_allocation() {
    if (Countdown::current) Countdown::current->count();
}

/// It rises when a file is left open.
inline int lowest_free_descriptor() {
    const int descriptor = dup(STDOUT_FILENO);
    close(descriptor);
    return descriptor;
}

/// Tries one call under every shortage, each time on a Trial that is made afresh.
class Sweep {
public:
    explicit Sweep(std::function<std::unique_ptr<Trial>()> make) : make_(std::move(make)) {}

    /// What went wrong first, or "".
    std::string problem() {
        for (const Shortage shortage : {InSystem, InArena, InBlock}) {
            Arena arena(buffer_.get(), Countdown::arena_bytes);
            std::optional<Arena::Use> use;
            if (shortage == InArena) use.emplace(arena);
            const auto held = [&] { return std::tuple(memory_stats().live, arena.used(), lowest_free_descriptor()); };
            const auto held_before = held();
            const Int count = run_undisturbed();
            if (count == 0) return "nothing is allocated";
            for (Int allowed = 0; allowed < count; ++allowed) {
                std::string found = run_disturbed(shortage, allowed);
                if (found.empty() && held() != held_before) found = "memory or a file is leaked";
                if (!found.empty()) return text("shortage ", shortage, " at ", allowed, " of ", count, ": ", found);
            }
        }
        return "";
    }

    /// How many runs have ended in a MemoryError, in all sweeps.
    static inline Int failures = 0;

private:
    /// Gives the number of allocations.
    Int run_undisturbed() {
        before_ = make_()->state();
        const std::unique_ptr<Trial> trial = make_();
        const Countdown countdown(InBlock, detail::max_index);
        trial->run();
        const Int count = countdown.allocations();
        after_ = Snapshot::of(trial->state(), trial->result());
        return count;
    }

    std::string run_disturbed(Shortage shortage, Int allowed) const {
        const std::unique_ptr<Trial> trial = make_();
        try {
            const Countdown countdown(shortage, allowed);
            trial->run();
            if (shortage != InSystem) return "nothing was thrown";
        } catch (const MemoryError& error) {
            ++failures;
            const char* const causes[] = {"out of memory", "the Arena has no room", "no memory for this Block"};
            if (!std::strstr(error.what(), causes[shortage])) return text("the cause is not named: ", error.what());
            if (!(trial->state() == before_)) return text("the state has changed, after: ", error.what());
            trial->rewind();
            trial->run();
        } catch (const std::exception& error) {
            return text("not a MemoryError: ", error.what());
        }
        return Snapshot::of(trial->state(), trial->result()) == after_ ? "" : "the outcome differs";
    }

    std::function<std::unique_ptr<Trial>()> make_;
    std::unique_ptr<char[]> buffer_{new char[Countdown::arena_bytes]};
    Snapshot before_, after_;
};

/// Sweeps `Kind(arguments...)`, which is a Trial.
template <class Kind, class... Arguments>
void sweep(const std::string& name, const Arguments&... arguments) {
    const std::string problem = Sweep([&] { return std::make_unique<Kind>(arguments...); }).problem();
    report(problem.empty() ? problem : name + ": " + problem, __FILE__, __LINE__);
}

} // namespace soak
