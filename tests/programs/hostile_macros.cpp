// flags: -O0
// The macros of <windows.h>, Arduino, X11 and Qt do not break the header, and the header leaves them as they were.
#include <math.h>   // NOLINT(modernize-deprecated-headers): Arduino includes these before it defines its macros
#include <stdlib.h> // NOLINT(modernize-deprecated-headers)

// NOLINTBEGIN(bugprone-macro-parentheses)
#define min(a, b) ((a) < (b) ? (a) : (b))
#define max(a, b) ((a) > (b) ? (a) : (b))
#define near
#define far
#define small char
#define interface struct
#define IN
#define OUT
#define ERROR 0

#define abs(x) ((x) > 0 ? (x) : -(x))
#define round(x) ((x) >= 0 ? long((x) + 0.5) : long((x)-0.5))
#define sq(x) ((x) * (x))
#define bit(b) (1UL << (b))
#define word(...) makeWord(__VA_ARGS__)
#define F(text) text
#define PI 3.1415926535897932384626433832795
#define HIGH 1
#define LOW 0
#define INPUT 0
#define OUTPUT 1
#define B0 0
#define B1 1

#define Bool int
#define Status int
#define None 0L
#define True 1
#define False 0
#define Success 0
#define Always 2
#define Complex 0
#define Unsorted 0

#define slots
#define signals public
#define emit
#define foreach(variable, container) for (variable : container)
#define forever for (;;)
// NOLINTEND(bugprone-macro-parentheses)

#include "nablatensor.hpp"

// NOLINTBEGIN(bugprone-incorrect-roundings,misc-redundant-expression): that is what the macros do
static_assert(min(1, 2) == 1 && max(1, 2) == 2 && abs(-3) == 3 && round(2.5) == 3);
static_assert(B0 + B1 + None + Complex == 1 && sizeof(Bool) == sizeof(Status));
// NOLINTEND(bugprone-incorrect-roundings,misc-redundant-expression)
static_assert(nabla::nn::Reduction::Unreduced != nabla::nn::Reduction::Mean);

#if defined(NABLA_INLINE) || defined(NABLA_LAZY) || defined(NABLA_X) || defined(NABLA_ISA)
#error "a private macro is left defined"
#endif

int main() {
    // Parentheses keep a macro from seeing a call.
    const nabla::Tensor x = (nabla::tensor({-2, 1}).abs)();
    return x.at(0) == 2 && x.dtype(nabla::DType::Boolean).at(0) == 1 ? 0 : 1;
}
