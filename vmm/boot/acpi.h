#pragma once

#include <cstdint>
#include <string>

#include "vmm/devices/device_table.h"

namespace forkd::vmm {

// Hardware-reduced ACPI tables for the board, to be placed at layout::acpi_tables. The RSDP comes first.
std::string make_acpi_tables(uint32_t vcpus, const DeviceTable& devices);

}  // namespace forkd::vmm
