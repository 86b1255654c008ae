#pragma once

#include "forkd/audit/trail.h"

// The paths that changed in a guest, for a sandbox that asks for them. The guest's agent reports them.
namespace forkd::audit {

// Call each time that its VM starts.
void track_changes(Trail& trail);
// Writes `changes` records, within a bounded time and size. A failure is recorded, not thrown.
Task<> collect_changes(TrailPtr trail);
// Call once its VM has gone. Records it if the changes went too.
void note_uncollected_changes(Trail& trail);

}  // namespace forkd::audit
