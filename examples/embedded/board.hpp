// What the examples need from the machine: a console, and the files in flash.
#pragma once

#include <cstddef>
#include <cstdint>

// From files.S.
extern "C" const char weights_file[], quantized_file[], samples_file[];
extern "C" const std::uint32_t weights_size, quantized_size, samples_size;

namespace board {

void write(const char* text);
void write(std::size_t number);

template <class... Parts>
void print(Parts... parts) {
    (write(parts), ...);
    write("\n");
}

} // namespace board
