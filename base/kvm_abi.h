#pragma once

// Include this in place of <linux/kvm.h>.
//
// Debian 12's headers put an empty structure before each flexible array. In C++ that takes up a byte, which moves the
// array and changes the numbers of the ioctls that name its structure: KVM answers them with EINVAL.

#include <linux/stddef.h>

#undef __DECLARE_FLEX_ARRAY
#define __DECLARE_FLEX_ARRAY(TYPE, NAME) TYPE NAME[0]  // NOLINT(bugprone-macro-parentheses)

#include <linux/kvm.h>

static_assert(sizeof(kvm_cpuid2) == 8 && sizeof(kvm_msrs) == 8, "<linux/kvm.h> was included before this header");
