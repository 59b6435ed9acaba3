// Reading the JSON files of a model. It needs nlohmann/json (Debian: nlohmann-json3-dev).
#pragma once

#include <fstream>
#include <stdexcept>
#include <string>

#include <nlohmann/json.hpp>

namespace chat {

using Json = nlohmann::json;

/// Gives what `read` makes of the file's contents. Any error on the way gets the file's name.
template <class Read>
auto read_json(const std::string& path, const Read& read) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::runtime_error("cannot open " + path);
    try {
        return read(Json::parse(file));
    } catch (const std::exception& error) {
        throw std::runtime_error(path + ": " + error.what());
    }
}

/// Refuses a setting that this example does not implement, since ignoring it would give wrong text. A setting that is
/// missing or null is fine.
inline void require_setting(const Json& object, const std::string& name, const Json& supported) {
    const auto found = object.find(name);
    if (found != object.end() && !found->is_null() && *found != supported)
        throw std::runtime_error(name + " is " + found->dump().substr(0, 200) + ", and only " + supported.dump() +
                                 " is supported");
}

} // namespace chat
