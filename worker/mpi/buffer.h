/* A call's input or output, as the program has laid it out.
 *
 * All of this may differ between the ranks of one call, but for the number of bytes. */
#pragma once

#include <stddef.h>

#include "library.h"

/* An array of counts or displacements. Only MPI 4's forms for large counts have wide numbers. */
struct numbers {
    const void *first;
    size_t width;
};

#define NUMBERS_OF(array) ((struct numbers){array, sizeof *(array)})

MPI_Count number_at(struct numbers numbers, int at);

struct buffer {
    char *base;
    MPI_Datatype datatype;
    int segments;
    /* The elements in each segment, and the bytes of values that they hold. */
    MPI_Count count;
    size_t segment_bytes;
    /* Where each segment begins, in elements. Without these, the segments follow each other. */
    struct numbers displacements;
    /* What keep_layout has made. */
    bool owns_datatype;
    void *own_displacements;
};

size_t bytes_in(const struct buffer *buffer);

struct buffer segment_of(const struct buffer *buffer, int segment);

/* Returns where the values begin if they lie in order and with no gaps, and otherwise NULL. */
char *find_run(const struct buffer *buffer);

bool is_on_host(const struct buffer *buffer);

/* These two copy between the buffer and a run of bytes, and return whether that has worked. */
bool pack(const struct buffer *buffer, char *run);
bool unpack(const char *run, const struct buffer *buffer);

/* Lets the program free its datatype and displacements. It returns whether that has worked, and
 * needs free_layout either way. */
bool keep_layout(struct buffer *buffer);
void free_layout(struct buffer *buffer);
