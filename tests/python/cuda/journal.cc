// The record of what a process has asked of CUDA and NCCL.
#include <mutex>

#include "standin.h"

namespace {
std::mutex lock;
std::string journal;
}  // namespace

void note(const std::string &line) {
    const std::lock_guard guard(lock);
    journal += line + "\n";
}

extern "C" size_t standin_read_journal(char *out, size_t size) {
    const std::lock_guard guard(lock);
    return journal.copy(out, size);
}
