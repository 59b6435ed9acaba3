// flags: -DNABLA_NO_SIMD -DNABLA_NO_THREADS
// libFuzzer's entry to all of our parsers. The variable FUZZ_TARGET picks one, so that they are compiled only once.
#include "csv.hpp"
#include "einsum.hpp"
#include "files.hpp"

#include <sstream>

namespace fuzz {

/// How the device of this name prints, or "" if it is not a name.
std::string printed_name(std::string_view name) {
    if (name == "cpu") return "cpu";
    if (name == "vulkan") return "vulkan:0";
    if (!starts_with(name, "vulkan:") || name.size() == 7) return "";
    Int index = 0;
    for (const char digit : name.substr(7)) {
        index = 10 * index + (digit - '0');
        if (digit < '0' || digit > '9' || index > std::numeric_limits<int>::max()) return "";
    }
    return "vulkan:" + std::to_string(index);
}

/// This build has no Vulkan, so a GPU's name comes back in the error that says so.
void device_name(std::string_view name) {
    const std::string expected = printed_name(name);
    try {
        std::ostringstream printed;
        printed << Device::parse(name);
        require(printed.str() == expected, "a device prints as it was named", printed.str());
    } catch (const DeviceError& error) {
        const std::string start = expected.empty() ? "Device::parse: expected" : expected + " is not available";
        require(starts_with(error.what(), start), "only a well-formed name reaches a device", error.what());
    }
}

auto chosen_target() {
    const std::map<std::string, void (*)(std::string_view)> targets = {{"npy", npy},
                                                                       {"npz", npz},
                                                                       {"inflate", deflate_stream},
                                                                       {"safetensors", safetensors},
                                                                       {"shards", shard_index},
                                                                       {"csv", csv},
                                                                       {"einsum", einsum_equation},
                                                                       {"device", device_name}};
    const char* const name = std::getenv("FUZZ_TARGET");
    if (name && targets.count(name) == 1) return targets.at(name);
    std::fputs("set FUZZ_TARGET to npy, npz, inflate, safetensors, shards, csv, einsum or device\n", stderr);
    std::_Exit(2);
}

} // namespace fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
    static const auto target = fuzz::chosen_target();
    target({reinterpret_cast<const char*>(data), size});
    // The library's heap keeps its blocks within reach, so LeakSanitizer cannot see that one is lost.
    fuzz::require(nabla::memory_stats().live == 0, "no library memory stays live");
    return 0;
}
