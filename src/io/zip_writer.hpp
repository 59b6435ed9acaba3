// Writing a zip archive whose members are stored as they are. The section numbers are those of zip.hpp's source.
#pragma once

#include "output.hpp"
#include "zip_stream.hpp"

#ifndef NABLA_NO_IO

namespace nabla::detail {

/// It never seeks, so it can write to a pipe.
template <class Lazy = void>
class ZipWriter {
public:
    ZipWriter(Index count, Index narrow_limit) : members_(count), narrow_limit_(narrow_limit) {}

    /// The member's name and its contents each come in two parts. Those of the name must live until `finish`.
    void add(Output<Lazy>& output, std::string_view name, std::string_view suffix, std::string_view head,
             std::string_view rest) {
        Crc32<std::conditional_t<true, std::uint32_t, Lazy>> crc;
        for (const std::string_view part : {head, rest})
            crc.add(reinterpret_cast<const unsigned char*>(part.data()), to_index(part.size()));
        const Member& member = *new (&members_[count_++]) Member{
            name, suffix, crc.value(), to_index(head.size()) + to_index(rest.size()), position_};
        write_header(output, member, false);
        write(output, head);
        write(output, rest);
    }

    void finish(Output<Lazy>& output) {
        const Index begin = position_;
        for (Index i = 0; i < count_; ++i) write_header(output, members_[i], true);
        const Index end = position_, size = end - begin, count = std::min<Index>(count_, 0xffff);
        if (count == 0xffff || end >= narrow_limit_) {
            write(output, "PK\6\6"); // 4.3.14
            write(output, {{44, 8}, {45, 2}, {45, 2}, {0, 8}, {count_, 8}, {count_, 8}, {size, 8}, {begin, 8}});
            write(output, "PK\6\7"); // 4.3.15
            write(output, {{0, 4}, {end, 8}, {1, 4}});
        }
        write(output, "PK\5\6"); // 4.3.16
        write(output, {{0, 4}, {count, 2}, {count, 2}, {narrowed(size), 4}, {narrowed(begin), 4}, {0, 2}});
    }

private:
    struct Member {
        std::string_view name, suffix;
        Index crc, size, header;
    };

    struct Field {
        Index value;
        int bytes;
    };

    static constexpr Index elsewhere = 0xffffffff; ///< the true value is in a field of Zip64

    Index narrowed(Index value) const { return value >= narrow_limit_ ? elsewhere : value; }

    void write(Output<Lazy>& output, std::string_view bytes) {
        output.write(bytes);
        position_ += to_index(bytes.size());
    }

    void write(Output<Lazy>& output, std::initializer_list<Field> fields) {
        for (const Field& field : fields) {
            output.write_little_endian(field.value, field.bytes);
            position_ += field.bytes;
        }
    }

    /// The member's own header (4.3.7), or its entry in the directory (4.3.12). The date is the earliest that the
    /// format has, so that equal tensors give equal files.
    void write_header(Output<Lazy>& output, const Member& member, bool is_entry) {
        constexpr Index utf8_name = 1 << 11, first_of_1980 = 0x21, from_unix = 3 << 8,
                        usual_mode = Index{0100644} << 16;
        const bool is_wide = narrowed(member.size) == elsewhere || narrowed(member.header) == elsewhere;
        const Index version = is_wide ? 45 : 20, size = is_wide ? elsewhere : member.size;
        const Index extra = !is_wide ? 0 : is_entry ? 28 : 20;
        write(output, is_entry ? "PK\1\2" : "PK\3\4");
        if (is_entry) write(output, {{from_unix | version, 2}});
        write(output,
              {{version, 2}, {utf8_name, 2}, {0, 4}, {first_of_1980, 2}, {member.crc, 4}, {size, 4}, {size, 4}});
        write(output, {{to_index(member.name.size() + member.suffix.size()), 2}, {extra, 2}});
        if (is_entry) write(output, {{0, 6}, {usual_mode, 4}, {is_wide ? elsewhere : member.header, 4}});
        write(output, member.name);
        write(output, member.suffix);
        if (is_wide)
            write(output, {{1, 2},
                           {extra - 4, 2},
                           {member.size, 8},
                           {member.size, 8},
                           {member.header, is_entry ? 8 : 0}}); // 4.5.3
    }

    Workspace<Member> members_;
    Index narrow_limit_;
    Index count_ = 0, position_ = 0;
};

} // namespace nabla::detail

#endif
