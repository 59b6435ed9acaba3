// Reads the names of the operations and primitives from src/, so that one without a row cannot go unnoticed. It relies
// on the layout that clang-format gives the source, and on the tests being run from the root of the repository.
#pragma once

#include "../support.hpp"

#include <cctype>
#include <fstream>
#include <map>
#include <set>

namespace operations {

using Names = std::set<std::string>;

inline bool starts_with(const std::string& line, const char* prefix) { return line.rfind(prefix, 0) == 0; }

inline std::vector<std::string> lines_of(const std::string& path) {
    std::ifstream file(path);
    if (!file) FAIL("cannot read ", path);
    std::vector<std::string> lines;
    for (std::string line; std::getline(file, line);) lines.push_back(line);
    return lines;
}

/// The header at `path`, and all that it includes from src/.
inline void add_headers(const std::string& path, Names& paths) {
    if (!paths.insert(path).second) return;
    for (const std::string& line : lines_of(path)) {
        if (!starts_with(line, "#include \"")) continue;
        std::string folder = path.substr(0, path.rfind('/')), name = line.substr(10, line.find('"', 10) - 10);
        for (; starts_with(name, "../"); name.erase(0, 3)) folder.erase(folder.rfind('/'));
        add_headers(support::text(folder, "/", name), paths);
    }
}

/// The name of the function whose declaration is on this line at this indentation, or "". The definition of a member
/// outside its class declares nothing.
inline std::string declared_name(const std::string& line, std::size_t indentation) {
    std::size_t end = line.find('(');
    if (line.find("sizeof...(") < end) end = line.find('(', end + 1);
    if (end == std::string::npos || line.find_first_not_of(' ') != indentation) return "";
    if (line[indentation] == '#' || line.find("//") < end || line.find('=') < end) return "";
    const std::size_t start = line.find_last_of(" &*:<", end) + 1;
    if (start > 0 && line[start - 1] == ':') return "";
    const std::string name = line.substr(start, end - start);
    if (name == "operator") return "operator()";
    return std::islower(name[0]) && name != "static_assert" ? name : "";
}

/// The functions that a header declares outside `detail` and outside any class.
inline void add_free_functions(const std::string& path, Names& names) {
    int hidden_depth = 0;
    for (const std::string& line : lines_of(path)) {
        if (starts_with(line, "namespace ") && (hidden_depth > 0 || line.find("detail") != std::string::npos))
            ++hidden_depth;
        else if (starts_with(line, "} // namespace") && hidden_depth > 0) --hidden_depth;
        else if (hidden_depth == 0) names.insert(declared_name(line, 0));
    }
}

/// The methods that Tensor and Var share, and the free functions of ops/, linalg/ and nn/.
inline Names public_functions() {
    Names names{"set"}, headers; // Tensor and Var declare `set` each for itself
    for (const nabla::Op& op : nabla::Op::all()) names.emplace(op.name());
    add_headers("src/nablatensor.hpp", headers);
    for (const std::string& path : headers) {
        if (path == "src/tensor/operations.hpp" || starts_with(path, "src/tensor/methods/"))
            for (const std::string& line : lines_of(path)) names.insert(declared_name(line, 4));
        if (starts_with(path, "src/ops/") || starts_with(path, "src/linalg/") || starts_with(path, "src/nn/"))
            add_free_functions(path, names);
    }
    names.erase("");
    return names;
}

/// The struct of each NABLA_PRIMITIVE, and the `name` that it declares, or "" if a template computes that.
inline std::map<std::string, std::string> declared_primitives() {
    std::map<std::string, std::string> primitives, name_of;
    Names headers;
    add_headers("src/nablatensor.hpp", headers);
    const auto between = [](const std::string& line, const std::string& opening, const char* ends) {
        const std::size_t start = line.find(opening) + opening.size();
        return line.substr(start, line.find_first_of(ends, start) - start);
    };
    for (const std::string& path : headers) {
        std::string type;
        for (const std::string& line : lines_of(path)) {
            if (starts_with(line, "struct ")) type = between(line, "struct ", " ;");
            if (starts_with(line, "    static constexpr const char* name = \""))
                name_of[type] = between(line, "\"", "\"");
            if (!starts_with(line, "NABLA_PRIMITIVE(")) continue;
            type = between(line, "(", ")");
            primitives[type] = name_of[type];
        }
    }
    return primitives;
}

} // namespace operations
