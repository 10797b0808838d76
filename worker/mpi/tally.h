/* Counts the bytes that go each way, for the line at the program's end. */
#pragma once

#include "call.h"

/* Where a call goes. All but the first are reasons to stay with the MPI library. */
enum way { BY_SWML, UNSUPPORTED, NO_JOB, SMALL, ON_GPU, EARLY, NO_HOOK, NO_GAIN, WAYS };

/* The call must have been accepted, so that its datatype is valid. */
void tally(enum way way, const struct call *call);

/* It makes no MPI call. */
void report_tally(void);
