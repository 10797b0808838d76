/* How a communicator gets its job. */
#pragma once

#include "group.h"

/* Takes the group from UNASKED to JOINING, and returns without waiting for another rank. It is
 * collective. The stage changes again in a task, which `outlasts_call` unless await_job follows. */
void begin_joining(struct group *group, bool outlasts_call);

/* Waits until the group is no longer JOINING, and its nonblocking calls have all started. */
void await_job(struct group *group);
