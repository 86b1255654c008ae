forkd_test(vmm_test LABEL unit
  SOURCES board_test.cc boot_test.cc cpu_test.cc disk_test.cc fake_guest.cc seccomp_test.cc spare_disk_test.cc vsock_test.cc
  LIBRARIES forkd_vmm)
