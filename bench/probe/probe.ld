/* All of the probe lies in the first 2 MiB. The memory above is for its commands. */
ENTRY(start)
SECTIONS {
  . = 1M;
  .text : { *(.text .text.* .rodata .rodata.*) }
  .note.pvh : { *(.note.pvh) }
  . = ALIGN(4K);
  .data : { *(.data .data.*) }
  .bss : { *(.bss .bss.*) }
  .tables (NOLOAD) : ALIGN(4K) { *(.tables) }
  ASSERT(. <= 2M, "the probe overlaps the pages of its commands")
  /DISCARD/ : { *(.note.* .comment .eh_frame) }
}
