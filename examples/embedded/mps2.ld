/* Arm's MPS2 board with the AN386 image, a Cortex-M4. Of its megabytes of RAM we allow ourselves 64 KiB. */
MEMORY {
    FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 512K
    RAM (rw)   : ORIGIN = 0x20000000, LENGTH = 64K
}

ENTRY(reset)

SECTIONS {
    .text : {
        LONG(stack_end)
        KEEP(*(.vectors))
        *(.text .text.* .rodata .rodata.*)
    } > FLASH

    .init_array : ALIGN(4) {
        constructors_begin = .;
        KEEP(*(SORT(.init_array.*) .init_array))
        constructors_end = .;
    } > FLASH

    .ARM.exidx : { *(.ARM.exidx*) } > FLASH

    /* The weights and the samples: the only part of flash that does not count as code. */
    .files : { *(.files) } > FLASH

    /* The stack comes first, so that it overflows out of RAM and not into the data. There is no heap. */
    .stack (NOLOAD) : {
        stack_begin = .;
        . += 8K;
        stack_end = .;
    } > RAM

    .data : ALIGN(8) {
        data_begin = .;
        *(.data .data.*)
        data_end = .;
    } > RAM AT > FLASH
    data_in_flash = LOADADDR(.data);

    .bss (NOLOAD) : {
        bss_begin = .;
        *(.bss .bss.* COMMON)
        bss_end = .;
    } > RAM
}
