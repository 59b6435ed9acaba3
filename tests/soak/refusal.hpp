// A system that can be told to have no memory left. Link with refusal.cpp and -Wl,--wrap=fopen.
#pragma once

namespace soak {

/// While it is true, every `operator new` and `fopen` fails.
void set_system_refuses(bool refuses);

} // namespace soak
