// SwitchML's C++ interface, on swml's worker. docs/reference/c.md lists the differences.
//
// Programs that were written for it do not look for failures, and would take a failed job's output
// for a sum. So a failure prints its cause, and ends the process with status 1.
//
// SPDX-License-Identifier: Apache-2.0
#pragma once

// Those programs also count on getting most of these from here.
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <limits>
#include <memory>
#include <sstream>
#include <thread>
#include <vector>

#include "config.h"
#include "job.h"

namespace switchml {

class JobQueue;

// Counts of jobs and packets.
class Stats {
  public:
    // Writes the counts since the last reset to standard error.
    void LogStats();
    void ResetStats();

  private:
    friend class JobQueue;
    struct Counts {
        uint64_t jobs = 0, elements = 0, packets = 0, retransmissions = 0;
    };
    void Add(uint64_t elements, uint64_t total_packets, uint64_t total_retransmissions);

    std::mutex mutex_;
    Counts total_, at_reset_;
};

// This process's rank. Any thread may use it.
class Context {
  public:
    enum ContextState { CREATED, STARTING, RUNNING, STOPPING, STOPPED };

    static Context& GetInstance();

    // Joins the other ranks, with `config` or else the file that Config::LoadFromFile finds. It
    // returns false, and does nothing, if it has been called before.
    bool Start(Config* config = nullptr);

    // Makes the unfinished jobs FAILED, and leaves. It does nothing unless the context is RUNNING.
    void Stop();

    // Queues a sum and returns at once. The buffers must be in host memory. They may be the same,
    // and may be those of earlier jobs: the result is as if the jobs ran one after the other.
    std::shared_ptr<Job> AllReduceAsync(void* in_ptr, void* out_ptr, uint64_t numel,
                                        DataType data_type, AllReduceOperation operation);

    // The same, and then waits for the job.
    std::shared_ptr<Job> AllReduce(void* in_ptr, void* out_ptr, uint64_t numel, DataType data_type,
                                   AllReduceOperation operation);

    void WaitForAllJobs();

    ContextState GetContextState();
    const Config& GetConfig();
    Stats& GetStats();

  private:
    Context() = default;

    // Start and Stop hold it.
    std::mutex mutex_;
    std::atomic<ContextState> state_{CREATED};
    Config config_;
    Stats stats_;
    // It is set before the context is RUNNING, and never freed, so no thread can outlive it.
    JobQueue* queue_ = nullptr;
};

}  // namespace switchml
