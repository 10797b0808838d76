/* Whether a communicator's reduce-scatters and all-gathers are faster through swml.
 *
 * No daemon can speed one of them up, so that depends on where the ranks are. Only in a blocking
 * call can all ranks learn it at the same point. */
#pragma once

#include "call.h"
#include "group.h"

/* Notes that the group needs a verdict on such calls, unless it has one. */
void ask_for_verdict(struct group *group, enum pattern pattern, bool has_gpu_memory);

/* Reaches the verdicts that were asked for, and joins the job if any is GAINS. It is collective,
 * and blocks. */
void reach_verdicts(struct group *group);
