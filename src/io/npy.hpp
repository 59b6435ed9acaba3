// NumPy's file of one array, as numpy.lib.format describes it: a Python dictionary, and then the elements.
#pragma once

#include "formats.hpp"
#include "npy_type.hpp"
#include "output.hpp"
#include "scanner.hpp"

namespace nabla {
namespace detail {

inline constexpr char npy_magic[] = "\x93NUMPY";
inline constexpr Index max_npy_header = 1 << 20;

template <class Stream>
bool parse_npy_type(Scanner<Stream>& scanner, Input& input, StoredArray& array) {
    if (scanner.peek() == '[' || scanner.peek() == '(')
        return input.decline("a structured dtype is not supported; save each field by itself");
    Word descr;
    return scanner.python_string(descr) && find_npy_type(input, descr, array);
}

template <class Stream>
bool parse_npy_dictionary(Stream& stream, Index size, StoredArray& array) {
    Input& input = stream.input;
    Scanner<Stream> scanner(stream, size);
    const auto extent = [&] {
        Index value = 0;
        if (!scanner.whole_number(value)) return false;
        scanner.accept('L'); // as Python 2 wrote long integers
        return array.add_extent(input, value);
    };
    bool has_order = false, has_shape = false;
    const auto member = [&] {
        Word key;
        if (!scanner.python_string(key) || !scanner.expect(':')) return false;
        if (key.is("descr") && !array.type) return parse_npy_type(scanner, input, array);
        if (key.is("shape") && !std::exchange(has_shape, true)) return scanner.sequence('(', ')', true, extent);
        if (!key.is("fortran_order") || std::exchange(has_order, true))
            return input.refuse("the header has an unknown or duplicate key, ", key);
        array.fortran_order = scanner.peek() == 'T';
        return scanner.keyword(array.fortran_order ? "True" : "False");
    };
    if (!scanner.sequence('{', '}', true, member) || !scanner.expect_end()) return false;
    return (array.type && has_order && has_shape) || input.refuse("the header lacks descr, fortran_order or shape");
}

/// Leaves the stream at the first element, and has seen that exactly the elements remain.
template <class Stream>
bool parse_npy_header(Stream& stream, StoredArray& array) {
    Input& input = stream.input;
    char start[12] = {};
    if (!stream.read(start, std::min<Index>(stream.remaining(), 6))) return false;
    if (std::memcmp(start, npy_magic, 6) != 0)
        return input.subject ? input.decline("it is not in the npy format") : refuse_format(input, "an npy");
    if (!stream.read(start + 6, 2)) return false;
    const Index major = little_endian(start + 6, 1), minor = little_endian(start + 7, 1);
    if (major < 1 || major > 3 || minor != 0) return input.refuse("npy version ", major, ".", minor, " is unknown");
    if (!stream.read(start + 8, major == 1 ? 2 : 4)) return false;
    const Index size = little_endian(start + 8, 4);
    if (size > max_npy_header) return input.refuse("its header of ", size, " bytes is over the limit of 1 MiB");
    if (size > stream.remaining()) return input.refuse("it is truncated inside its header of ", size, " bytes");
    if (!parse_npy_dictionary(stream, size, array)) return false;
    if (array.bytes() == stream.remaining()) return true;
    return input.refuse(array.bytes() > stream.remaining() ? "it is truncated" : "it is too long", ": shape ",
                        array.extents, " needs ", array.bytes(), " bytes, and ", stream.remaining(), " are there");
}

NABLA_LAZY Tensor read_npy(Input& input) {
    InputStream stream{input, 0};
    StoredArray array;
    if (!parse_npy_header(stream, array)) return {};
    InputStream trial = stream;
    return check_elements(trial, array) ? read_elements(stream, array) : Tensor();
}
NABLA_COMPILED_ONCE(Tensor read_npy(Input&));

/// What stands before the elements of a tensor, in version 1.0.
template <class Lazy = void>
class NpyHeader {
public:
    explicit NpyHeader(const Tensor& x) {
        const StoredType& type = stored_type<Lazy>(body(x).dtype);
        if (!type.kind) fail<DTypeError>("NumPy has no BF16; convert it with f32(), or use save_safetensors");
        const Shape& shape = shape_of(x);
        Message dictionary;
        dictionary.add("{'descr': '", type.size == 1 ? "|" : "<", std::string_view(&type.kind, 1), type.size);
        dictionary.add("', 'fortran_order': False, 'shape': ");
        if (shape.rank() == 1) dictionary.add("(", shape[0], ",), }");
        else dictionary.add(shape, ", }");
        const std::size_t preamble = 10, length = std::strlen(dictionary.c_str());
        size_ = (preamble + length + 64) / 64 * 64;
        std::memset(bytes_, ' ', size_);
        std::memcpy(bytes_, npy_magic, 6);
        const char version_and_size[] = {1, 0, static_cast<char>(size_ - preamble), 0};
        std::memcpy(bytes_ + 6, version_and_size, 4);
        std::memcpy(bytes_ + preamble, dictionary.c_str(), length);
        bytes_[size_ - 1] = '\n';
    }

    std::string_view bytes() const { return {bytes_, size_}; }

private:
    char bytes_[192]; ///< enough for eight extents whose product fits 63 bits
    std::size_t size_;
};

} // namespace detail

/// Reads an array that `numpy.save` wrote. The result is contiguous, and has its own copy of the elements.
NABLA_LAZY [[nodiscard]] Tensor load_npy(const void* data, std::size_t size) {
    const detail::CallSite call("load_npy");
    detail::Input input(data, size);
    return input.value_or_raise(detail::read_npy(input));
}

NABLA_LAZY Result<Tensor> try_load_npy(const void* data, std::size_t size) {
    const detail::CallSite call("load_npy");
    detail::Input input(data, size);
    return input.result(detail::read_npy(input));
}

#ifndef NABLA_NO_IO

NABLA_LAZY [[nodiscard]] Tensor load_npy(const detail::Path& path) {
    const detail::CallSite call("load_npy");
    detail::Input input(path);
    return input.value_or_raise(detail::read_npy(input));
}

NABLA_LAZY Result<Tensor> try_load_npy(const detail::Path& path) {
    const detail::CallSite call("load_npy");
    detail::Input input(path);
    return input.result(detail::read_npy(input));
}

/// Writes a Tensor, or the value of a Var, for `numpy.load`. If it fails, a file that was there is left as it was.
template <class X>
detail::For<void, X> save_npy(const detail::Path& path, const X& x) {
    using namespace detail;
    const Call call("save_npy", x);
    const NpyHeader<> header(value_of(x));
    require_memory_to_write(value_of(x));
    Output<> output(path);
    output.write(header.bytes());
    output.write_elements(value_of(x));
    output.commit();
}

#endif

} // namespace nabla
