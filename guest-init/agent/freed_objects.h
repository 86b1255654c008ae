#pragma once

namespace forkd::guest {

// Wipes the kernel's freed objects of the kinds that hold programs' data: the buffers of sockets and terminals, paths,
// and the registers of processes that have ended. They share pages with objects in use, so no list of free pages has
// them.
void wipe_freed_objects();

}  // namespace forkd::guest
