// A draft is the temporary file that a save writes, and that takes the target's name once it is complete.
//
// Its name follows from the target's, so the next save finds one that a killed program left behind. A program holds a
// lock on its draft, which the system lifts when it dies; that tells an abandoned draft from one that is being written.
#pragma once

#include "input.hpp"

#ifndef NABLA_NO_IO

namespace nabla::detail {

/// What the drafts of all systems share. Each adds `open(target)`, `commit()` and `discard()`. The first two give false
/// and set `errno` if they fail, and the last must follow in any case.
template <class = void>
class DraftBase : Pinned {
public:
    std::FILE* file = nullptr;

protected:
    /// Saves of one target that run at the same time take a slot each. A name holds a hash of the target's, which may
    /// be as long as a name can be. Different targets do not share names, since on some network drives a lock counts
    /// only on the machine that took it.
    void choose_name(unsigned slot) {
        const std::size_t folder = folder_size(target_);
        std::snprintf(name_, sizeof name_, "%.*s.nabla-%08x-%u.tmp", static_cast<int>(folder), target_,
                      static_cast<unsigned>(Word::of(target_ + folder).hash), slot);
    }

    /// Calls `remove_if_abandoned()` with the name of each slot, until it has found none there a few times in a row.
    template <class Remove>
    void sweep(const Remove& remove_if_abandoned) {
        for (unsigned slot = 0, vacant = 0; vacant < 4 && slot < max_slots; ++slot) {
            choose_name(slot);
            vacant = remove_if_abandoned() ? 0 : vacant + 1;
        }
    }

    /// Calls `create()` with the name of each slot, for as long as it fails with EEXIST.
    template <class Create>
    bool take_name(const Create& create) {
        for (unsigned slot = 0; slot < max_slots; ++slot) {
            choose_name(slot);
            has_name_ = create();
            if (has_name_ || errno != EEXIST) break;
        }
        return has_name_;
    }

    /// Renaming would get past the protection of a read-only file.
    static bool may_write(const char* target) {
        std::FILE* const probe = open_file(target, "r+b");
        return probe ? std::fclose(probe) == 0 : errno == ENOENT;
    }

    bool close_file() { return !file || std::fclose(std::exchange(file, nullptr)) == 0; }

    static constexpr unsigned max_slots = 10000;

    char target_[max_path] = {};
    char name_[max_path + 32] = {};
    bool has_name_ = false;
};

#if !defined(NABLA_POSIX_FILES) && !defined(_WIN32)

/// With only the C library there are no locks, no links and no way to flush a disk.
template <class Lazy = void>
class Draft : public DraftBase<Lazy> {
public:
    bool open(const char* target) {
        std::snprintf(this->target_, sizeof this->target_, "%s", target);
        return this->may_write(target) &&
               this->take_name([&] { return (this->file = open_file(this->name_, "wbx")) != nullptr; });
    }

    bool commit() {
        if (!this->close_file() || (std::rename(this->name_, this->target_) != 0 && !swap_in())) return false;
        this->has_name_ = false;
        return true;
    }

    void discard() {
        this->close_file();
        if (std::exchange(this->has_name_, false)) std::remove(this->name_);
    }

private:
    /// Where rename refuses to replace a file, the old one steps aside, and comes back if need be.
    bool swap_in() {
        char aside[sizeof this->name_ + 1];
        std::snprintf(aside, sizeof aside, "%s~", this->name_);
        if (std::rename(this->target_, aside) != 0) return false;
        const bool replaced = std::rename(this->name_, this->target_) == 0;
        if (replaced) std::remove(aside);
        else std::rename(aside, this->target_);
        return replaced;
    }
};

#endif

} // namespace nabla::detail

#endif
