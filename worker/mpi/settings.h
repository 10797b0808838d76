/* The variables that decide where a communicator's calls go, which its ranks must share. */
#pragma once

#include <stdint.h>

#include "library.h"

struct settings {
    uint64_t min_bytes;
    /* Why no call can go through swml, or NULL. */
    const char *obstacle;
};

/* Reads this rank's settings, and compares them with the others'. It is collective, and returns
 * NULL or why it has failed. Unless it `may_block`, a difference ends the program later instead. */
const char *agree_on_settings(MPI_Comm comm, int size, bool may_block, struct settings *settings);
