/* A call on its way through swml, with copies of the buffers that swml cannot take.
 *
 * Other ranks' buffers may be fine, so such a call cannot go to the MPI library instead. The
 * functions that return a text return NULL, or why they have failed. */
#pragma once

#include "call.h"
#include "group.h"

struct transfer {
    struct call call;
    swml_call *handle;
    char *input_copy, *output_copy;
};

/* The group must have joined. If the buffers are not `known_on_host`, this looks. */
const char *start_transfer(struct transfer *transfer, const struct group *group,
                           bool known_on_host);

/* Waits for a transfer that has started, and hands the result to the program. */
const char *finish_transfer(struct transfer *transfer);
