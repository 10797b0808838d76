#include "buffer.h"

#include <limits.h>
#include <stdlib.h>
#include <swml.h>

MPI_Count number_at(struct numbers numbers, int at) {
    return numbers.width == sizeof(int) ? ((const int *)numbers.first)[at]
                                        : ((const MPI_Count *)numbers.first)[at];
}

size_t bytes_in(const struct buffer *buffer) {
    return (size_t)buffer->segments * buffer->segment_bytes;
}

static MPI_Count extent_of(MPI_Datatype datatype) {
    MPI_Count lower_bound, extent = 0;
    PMPI(Type_get_extent_x)(datatype, &lower_bound, &extent);
    return extent;
}

static MPI_Count displacement_of(const struct buffer *buffer, int segment) {
    return buffer->displacements.first ? number_at(buffer->displacements, segment)
                                       : segment * buffer->count;
}

struct buffer segment_of(const struct buffer *buffer, int segment) {
    MPI_Count offset = displacement_of(buffer, segment) * extent_of(buffer->datatype);
    return (struct buffer){.base = buffer->base + offset,
                           .datatype = buffer->datatype,
                           .segments = 1,
                           .count = buffer->count,
                           .segment_bytes = buffer->segment_bytes};
}

static bool is_predefined(MPI_Datatype datatype) {
    int combiner = MPI_COMBINER_NAMED;
#if MPI_VERSION >= 4
    /* The other form fails for a datatype that was made with large counts. */
    MPI_Count integers, addresses, counts, datatypes;
    PMPI(Type_get_envelope_c)(datatype, &integers, &addresses, &counts, &datatypes, &combiner);
#else
    int integers, addresses, datatypes;
    PMPI(Type_get_envelope)(datatype, &integers, &addresses, &datatypes, &combiner);
#endif
    return combiner == MPI_COMBINER_NAMED;
}

/* A derived datatype can reorder values even if it has no gaps. */
static bool has_plain_segments(const struct buffer *buffer) {
    return is_predefined(buffer->datatype) &&
           (size_t)(buffer->count * extent_of(buffer->datatype)) == buffer->segment_bytes;
}

char *find_run(const struct buffer *buffer) {
    if (!has_plain_segments(buffer))
        return NULL;
    for (int at = 1; buffer->displacements.first && at < buffer->segments; at++) {
        if (displacement_of(buffer, at) != displacement_of(buffer, at - 1) + buffer->count)
            return NULL;
    }
    return segment_of(buffer, 0).base;
}

/* Only the MPI library touches scattered values, so a look at one of them is enough. */
bool is_on_host(const struct buffer *buffer) {
    const char *run = find_run(buffer);
    if (run)
        return swml_is_host_memory(run, bytes_in(buffer));
    MPI_Count first = 0, extent;
    PMPI(Type_get_true_extent_x)(buffer->datatype, &first, &extent);
    return swml_is_host_memory(segment_of(buffer, 0).base + first, 1);
}

/* A program passes GPU memory only to an MPI library that can reach it, so that one copies. */
static bool copy_piece(char *base, int count, MPI_Datatype datatype, char *run, int bytes,
                       bool is_to_run) {
    int position = 0;
    int status = is_to_run
                     ? PMPI(Pack)(base, count, datatype, run, bytes, &position, MPI_COMM_SELF)
                     : PMPI(Unpack)(run, bytes, &position, base, count, datatype, MPI_COMM_SELF);
    return status == MPI_SUCCESS;
}

/* Only a reduction's segments can have over INT_MAX bytes, and those are plain. */
static bool copy_segment(struct buffer segment, char *run, bool is_to_run) {
    size_t bytes = segment.segment_bytes;
    if (bytes <= INT_MAX)
        return copy_piece(segment.base, (int)segment.count, segment.datatype, run, (int)bytes,
                          is_to_run);
    for (size_t at = 0; at < bytes; at += INT_MAX) {
        int piece = bytes - at < INT_MAX ? (int)(bytes - at) : INT_MAX;
        if (!copy_piece(segment.base + at, piece, MPI_BYTE, run + at, piece, is_to_run))
            return false;
    }
    return true;
}

static bool copy(const struct buffer *buffer, char *run, bool is_to_run) {
    for (int at = 0; at < buffer->segments; at++, run += buffer->segment_bytes) {
        if (!copy_segment(segment_of(buffer, at), run, is_to_run))
            return false;
    }
    return true;
}

bool pack(const struct buffer *buffer, char *run) {
    return copy(buffer, run, true);
}

bool unpack(const char *run, const struct buffer *buffer) {
    return copy(buffer, (char *)run, false);
}

bool keep_layout(struct buffer *buffer) {
    if (buffer->displacements.first) {
        size_t bytes = (size_t)buffer->segments * buffer->displacements.width;
        buffer->own_displacements = malloc(bytes);
        if (!buffer->own_displacements)
            return false;
        memcpy(buffer->own_displacements, buffer->displacements.first, bytes);
        buffer->displacements.first = buffer->own_displacements;
    }
    if (is_predefined(buffer->datatype))
        return true;
    /* MPI_Type_dup would run the program's callbacks for attributes. */
    buffer->owns_datatype =
        PMPI(Type_contiguous)(1, buffer->datatype, &buffer->datatype) == MPI_SUCCESS;
    return buffer->owns_datatype && PMPI(Type_commit)(&buffer->datatype) == MPI_SUCCESS;
}

void free_layout(struct buffer *buffer) {
    free(buffer->own_displacements);
    if (buffer->owns_datatype)
        PMPI(Type_free)(&buffer->datatype);
}
