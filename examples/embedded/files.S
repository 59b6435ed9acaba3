/* Puts files into flash, each as NAME_file and NAME_size. Tensors are read in place only if they are aligned. */
.macro embed name, path
    .global \name\()_file, \name\()_size
    .balign 8
\name\()_file:
    .incbin "\path"
1:  .balign 4
\name\()_size:
    .long 1b - \name\()_file
.endm

.section .files, "a"
embed weights, weights.safetensors
embed quantized, quantized.safetensors
embed samples, samples.safetensors
