// flags: -DDRAW=main
// Calls to_dot, from a function that -DDRAW names.
#include "nablatensor.hpp"

int DRAW() { return nabla::to_dot(nabla::Var::ones({})).rfind("digraph", 0) == 0 ? 0 : 1; }
