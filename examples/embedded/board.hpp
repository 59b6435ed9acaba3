// What the examples need from the machine: a console, and the files in flash.
#pragma once

#include <cstddef>

// From files.S.
extern "C" const char weights_begin[], weights_end[], samples_begin[], samples_end[];

namespace board {

void write(const char* text);
void write(std::size_t number);

template <class... Parts>
void print(Parts... parts) {
    (write(parts), ...);
    write("\n");
}

} // namespace board
