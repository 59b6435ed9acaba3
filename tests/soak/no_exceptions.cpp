// flags: -fno-exceptions
// Without exceptions no destructor runs, and yet a saver that runs out of memory must leave nothing behind.
// The argument is a path in an empty folder, which a success removes.
#include "nablatensor.hpp"

#include <unistd.h>

using namespace nabla;

namespace {
std::string folder;
}

int main(int count, char** arguments) {
    if (count != 2) return 2;
    const std::string path = arguments[1];
    folder = path.substr(0, path.rfind('/'));
    const Tensor x = Tensor::ones({64, 64}).transpose();
    const TensorMap map{{"contiguous", x.transpose()}, {"view", x}};

    set_error_handler([](const char* text) {
        const bool passed = std::strstr(text, "the Arena has no room") && rmdir(folder.c_str()) == 0;
        if (!passed) std::fprintf(stderr, "%s is not empty, or this is the wrong error: %s\n", folder.c_str(), text);
        std::_Exit(passed ? 0 : 1);
    });
    static char buffer[4096];
    Arena arena(buffer, sizeof buffer);
    const Arena::Use use(arena);
    if (path.substr(path.rfind('.')) == ".npy") save_npy(path, x);
    else save_safetensors(path, map);
    return 1;
}
