/* What the environment asks of libswml-mpi. */
#pragma once

#include <stdint.h>

/* All ranks of a communicator must have the same, since they decide where a call goes. */
struct settings {
    int64_t has_controller;
    int64_t embeds;
    int64_t min_bytes;
};

/* Returns NULL, or what is wrong with a variable. */
const char *read_settings(struct settings *settings);

/* The start of the names of this program's jobs. */
const char *job_prefix(void);
