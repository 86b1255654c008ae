// The probe's ring 0: it sets the CPU up, drops to ring 3, and from then on only halts and takes interrupts.
// Software KVM emulates ring 0 an instruction at a time, so everything else belongs in ring 3.

#define KERNEL_CODE 0x10
#define USER_DATA (0x20 | 3)
#define USER_CODE (0x28 | 3)
#define TASK 0x30
#define GENERAL_PROTECTION 13
#define DEVICE_VECTOR 32
#define SERIAL_GSI 4
#define VSOCK_GSI 16
#define PIC_MASK 0x21
#define MSR_EFER 0xc0000080
#define MAPPED_GIB 33
// Present, writable, user, accessed. With the last set ahead, running the probe changes no page table.
#define TABLE_FLAGS 0x27
#define LARGE_PAGE_FLAGS (TABLE_FLAGS | 0xc0)
#define IOAPIC 0xfec00000
#define MSR_APIC_BASE 0x1b
#define MSR_APIC_EOI 0x80b
#define MSR_APIC_SPURIOUS 0x80f
#define FRAME_BYTES 40

.macro set_gate vector, handler
        mov $\handler, %eax
        mov %ax, idt + \vector * 16
        movl $(0x8e00 << 16 | KERNEL_CODE), idt + \vector * 16 + 2
        shr $16, %eax
        mov %ax, idt + \vector * 16 + 6
.endm

        // QEMU enters an ELF kernel where this note says (XEN_ELFNOTE_PHYS32_ENTRY), in 32-bit mode.
        .section .note.pvh, "a", @note
        .balign 4
        .long 4, 8, 18
        .asciz "Xen"
        .quad start_32

        .text
        .code32
start_32:
        movl $(middle_table + TABLE_FLAGS), top_table
        movl $(leaf_tables + TABLE_FLAGS), middle_table
        movl $LARGE_PAGE_FLAGS, leaf_tables
        mov $top_table, %eax
        mov %eax, %cr3
        mov $0x20, %eax  // Physical address extension.
        mov %eax, %cr4
        mov $MSR_EFER, %ecx
        rdmsr
        or $0x100, %eax  // Long mode.
        wrmsr
        mov $0x80000011, %eax  // Paging.
        mov %eax, %cr0
        lgdt gdt_pointer
        ljmp $KERNEL_CODE, $start

        .code64
        .globl start
start:  // Entered as Linux would be, with the boot parameters in %rsi.
        mov $kernel_stack_top, %esp

        movq $(middle_table + TABLE_FLAGS), top_table
        xor %ecx, %ecx
        mov $(leaf_tables + TABLE_FLAGS), %eax
1:      mov %rax, middle_table(, %rcx, 8)
        add $4096, %eax
        inc %ecx
        cmp $MAPPED_GIB, %ecx
        jb 1b
        xor %ecx, %ecx
        mov $LARGE_PAGE_FLAGS, %eax
2:      mov %rax, leaf_tables(, %rcx, 8)
        add $(2 << 20), %rax
        inc %ecx
        cmp $(MAPPED_GIB * 512), %ecx
        jb 2b
        mov $top_table, %eax
        mov %rax, %cr3

        mov $task, %eax
        mov %ax, gdt + TASK + 2
        shr $16, %eax
        mov %al, gdt + TASK + 4
        lgdt gdt_pointer
        mov $TASK, %ax
        ltr %ax
        // Any other exception finds no gate, and ends in a triple fault.
        set_gate GENERAL_PROTECTION, halt_for_ring_3
        set_gate DEVICE_VECTOR, device_interrupt
        lidt idt_pointer

        mov $MSR_APIC_BASE, %ecx
        rdmsr
        or $0xc00, %eax  // Enabled, as an x2APIC.
        wrmsr
        mov $MSR_APIC_SPURIOUS, %ecx
        mov $0x1ff, %eax
        xor %edx, %edx
        wrmsr
        mov $IOAPIC, %ebx
        movl $(0x10 + 2 * VSOCK_GSI), (%rbx)
        movl $DEVICE_VECTOR, 0x10(%rbx)
        movl $(0x10 + 2 * SERIAL_GSI), (%rbx)
        movl $DEVICE_VECTOR, 0x10(%rbx)
        mov $0xff, %al  // The serial port's line reaches the PIC too.
        out %al, $PIC_MASK

        mov %rsi, %rdi
        pushq $USER_DATA
        pushq $(user_stack_top - 8)
        pushq $0x202  // Interrupts on.
        pushq $USER_CODE
        pushq $probe_main
        iretq

// Ring 3 cannot halt, so its attempt arrives here, with interrupts off.
halt_for_ring_3:
        add $8, %rsp  // The error code.
        cmpq $wait_for_interrupt, (%rsp)
        jne crash
        incq (%rsp)
        cmpb $0, interrupted
        jne 2f
1:      sti
        hlt
        jmp 1b
2:      iretq

device_interrupt:
        push %rax
        push %rcx
        push %rdx
        movb $1, interrupted
        mov $MSR_APIC_EOI, %ecx
        xor %eax, %eax
        xor %edx, %edx
        wrmsr
        pop %rdx
        pop %rcx
        pop %rax
        // Whether it interrupted ring 3 or the halt, ring 3's frame is the one at the top of the stack.
        mov $(kernel_stack_top - FRAME_BYTES), %esp
        iretq

// Returns once there has been an interrupt since the last return.
        .globl wait_for_interrupt
wait_for_interrupt:
        hlt
        movb $0, interrupted
        ret

        .globl crash
crash:  ud2

// The compiler calls these on its own.
        .globl memcpy, memset
memcpy: mov %rdi, %rax
        mov %rdx, %rcx
        rep movsb
        ret
memset: mov %rdi, %r8
        mov %esi, %eax
        mov %rdx, %rcx
        rep stosb
        mov %r8, %rax
        ret

        .data
        .balign 16
gdt:    .quad 0, 0
        .quad 0x00af9b000000ffff, 0x00cf93000000ffff  // Ring 0 code and data.
        .quad 0x00cff3000000ffff, 0x00affb000000ffff  // Ring 3 data and code.
        .quad 0x00008900000000e8, 0                   // The task; start fills in its address.
gdt_pointer:
        .word . - gdt - 1
        .quad gdt
        .balign 16
idt:    .fill (DEVICE_VECTOR + 1) * 16
idt_pointer:
        .word . - idt - 1
        .quad idt
        .balign 16
task:   .long 0
        .quad kernel_stack_top
        .fill 90
        .word 104   // Where the map of ports begins,
        .fill 128   // which opens the first 1,024 to ring 3.
        .byte 0xff
interrupted:
        .byte 0

        .balign 16
        .fill 128
kernel_stack_top:
        .fill 2048
user_stack_top:

        .section .tables, "aw", @nobits
        .balign 4096
top_table:
        .skip 4096
middle_table:
        .skip 4096
leaf_tables:
        .skip MAPPED_GIB * 4096

        .section .note.GNU-stack, "", @progbits
