// A communicator of the stand-in for NCCL. Its messages are files, so that a send never waits.
#pragma once

#include <atomic>
#include <vector>

#include "standin.h"

// The values are NCCL's.
enum Result { DONE = 0, INVALID_ARGUMENT = 4, INVALID_USAGE = 5 };

struct Communicator {
    std::string path;
    int size, rank, device;
    // Messages are numbered at the call, so those of different streams cannot be confused.
    std::vector<int> sent = std::vector<int>(size), received = std::vector<int>(size);
    // NCCL runs one communicator's calls in their order, on whichever streams they are.
    Mark last_call{};
    std::atomic<bool> is_aborted = false;
    std::atomic<Result> error = DONE;
};

Task sender(Communicator *comm, const void *data, size_t bytes, int peer);
Task receiver(Communicator *comm, void *data, size_t bytes, int peer);
