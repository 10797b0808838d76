// libswml's functions, and its statuses as exceptions.
#pragma once

#include <dlfcn.h>

#include <optional>
#include <string>

#include "python.h"
#include "swml.h"

namespace swml {

// They are looked up in the package's own copy, since a preloaded one may be of another release.
struct Library {
    void* handle;
// NOLINTBEGIN(bugprone-macro-parentheses): The argument is the name that it declares.
#define FUNCTION(name) \
    decltype(&swml_##name) name = reinterpret_cast<decltype(name)>(dlsym(handle, "swml_" #name))
    FUNCTION(allgather);
    FUNCTION(allgather_start);
    FUNCTION(allreduce);
    FUNCTION(allreduce_start);
    FUNCTION(announce);
    FUNCTION(cancel);
    FUNCTION(job);
    FUNCTION(join_through);
    FUNCTION(last_error);
    FUNCTION(leave);
    FUNCTION(read_counter);
    FUNCTION(read_shares);
    FUNCTION(read_variable);
    FUNCTION(reduce_scatter);
    FUNCTION(reduce_scatter_start);
    FUNCTION(report);
    FUNCTION(set_call_timeout);
    FUNCTION(wait);
    FUNCTION(warn_of_bypass);
#undef FUNCTION
    // NOLINTEND(bugprone-macro-parentheses)
};

inline std::optional<Library> library;

inline python::Exception error(swml_status status, const std::string& text) {
    const auto ours = [&](const char* name) { return python::Exception("swml", name, text); };
    switch (status) {
    case SWML_ERROR_INVALID: return {"builtins", "ValueError", text};
    case SWML_ERROR_UNREACHABLE: return ours("UnreachableError");
    case SWML_ERROR_REFUSED:
    case SWML_ERROR_OVER_LIMIT: return ours("RefusedError");
    case SWML_ERROR_TIMEOUT: return ours("StalledError");
    case SWML_ERROR_MISMATCH: return ours("MismatchError");
    case SWML_ERROR_JOB_ENDED: return ours("JobEndedError");
    case SWML_ERROR_CANCELLED: return ours("CancelledError");
    default: return ours("Error");
    }
}

inline void check(swml_status status) {
    if (status != SWML_OK) throw error(status, library->last_error());
}

// A variable that is malformed reads as unset, and joining then reports it.
inline uint64_t variable(swml_variable name, uint64_t if_unset) {
    library->read_variable(name, &if_unset);
    return if_unset;
}

} // namespace swml
