#pragma once

#include <string>

// The snapshots that the Linux cases start from. Building them takes minutes, so they are built once and stored with
// the build, as an archive of a daemon's state folder. They are built again when a program that shapes them changes.
namespace forkd::test {

// These return a snapshot's name. The first is what `forkctl build base` makes.
std::string base_golden();
// The same image with `tool` added: see tool/main.cc.
std::string one_vcpu_golden();  // Booted from the bzImage.
std::string two_vcpu_golden();  // Booted from the ELF kernel.

// Creates a state folder that holds the three snapshots, none of which gets a warm pool.
void unpack_golden_snapshots(const std::string& state_dir);

}  // namespace forkd::test
