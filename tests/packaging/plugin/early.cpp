// A linked library that computes in a static constructor, before the program's own constructors have run. With PROGRAM,
// the program. Its copies of the inline functions win, and they must already know the processor.
#include "nablatensor.hpp"

extern const std::string_view early_instruction_set;

#ifdef PROGRAM
int main() { return nabla::build_info().instruction_set == early_instruction_set ? 0 : 1; }
#else
const std::string_view early_instruction_set = nabla::build_info().instruction_set;
#endif
