// JAX's contenders are written in Python. So that the cases are listed only once, each starts as a C++ program, which
// names them and then turns into a Python process that is given their fields as JSON. peer_jax.py goes on from there.
#pragma once

#include "contender.hpp"

#include <cstdlib>
#include <sstream>
#include <unistd.h>

namespace bench {

/// A member of a JSON object, with the comma that comes before it.
template <class Value>
std::string member(const std::string& name, const Value& value) {
    std::ostringstream text;
    text.precision(17);
    text << ", \"" << name << "\": ";
    if constexpr (std::is_same_v<Value, Sizes>) {
        text << '[';
        for (std::size_t i = 0; i < value.size(); ++i) text << (i ? ", " : "") << value[i];
        text << ']';
    } else {
        text << value;
    }
    return text.str();
}

/// `members_of` gives what the group's script needs to know of a case, beyond its Row.
template <class Case>
int serve_jax(const std::string& group, const std::vector<Case>& cases, std::string (*members_of)(const Case&)) {
    introduce("JAX " JAX_VERSION, cases);
    std::string json;
    for (const Case& row : cases)
        json += (json.empty() ? "[{\"name\": \"" : ", {\"name\": \"") + row.name + '"' +
                member("threads", row.threads) + member("is_f64", row.is_f64) + member("tolerance", row.tolerance) +
                members_of(row) + '}';
    json += ']';
    const std::string script = BENCH_FOLDER "/" + group + "/jax_" + group + ".py";
    setenv("PYTHONPATH", BENCH_FOLDER, 1);
    setenv("OPENBLAS_NUM_THREADS", "1", 1); // JAX factors with SciPy's OpenBLAS, and those rows have one thread
    execl(PYTHON, PYTHON, "-B", script.c_str(), json.c_str(), nullptr);
    std::perror(PYTHON);
    return 1;
}

} // namespace bench
