// Forwards to dispatch.hpp, which has `widest_call`.
#pragma once

#include "dispatch.hpp"
