/* Puts files into flash, each between NAME_begin and NAME_end. Tensors are read in place only if they are aligned. */
.macro embed name, path
    .global \name\()_begin, \name\()_end
    .balign 8
\name\()_begin:
    .incbin "\path"
\name\()_end:
.endm

.section .files, "a"
embed weights, weights.safetensors
embed samples, samples.safetensors
