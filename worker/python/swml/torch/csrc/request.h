// One call of the worker's, on flat host memory.
#pragma once

#include "worker.h"

namespace swml {

enum class Kind { allreduce, reduce_scatter, allgather };

struct Request {
    Kind kind;
    const void* input;
    void* output;
    // Of the whole allreduce, or of one segment.
    int64_t count;
    swml_type type;
    swml_op op;

    swml_status run(swml_worker* worker) const {
        if (kind == Kind::allgather) return library->allgather(worker, input, output, count, type);
        const auto reduce = kind == Kind::allreduce ? library->allreduce : library->reduce_scatter;
        return reduce(worker, input, output, count, type, op);
    }

    swml_status start(swml_worker* worker, swml_call** call) const {
        if (kind == Kind::allgather)
            return library->allgather_start(worker, input, output, count, type, call);
        const auto reduce =
            kind == Kind::allreduce ? library->allreduce_start : library->reduce_scatter_start;
        return reduce(worker, input, output, count, type, op, call);
    }
};

} // namespace swml
