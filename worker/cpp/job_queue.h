// Turns jobs into swml's calls.
//
// SwitchML runs one job at a time, and programs count on that: its benchmark queues many sums in
// place on one buffer. swml's calls overlap, so a job waits while an earlier one has its memory.
#pragma once

#include <swml.h>

#include <deque>

#include "switchml/context.h"

namespace switchml {

class JobQueue {
  public:
    // It takes the worker over.
    JobQueue(swml_worker* worker, Stats& stats);

    std::shared_ptr<Job> Submit(Tensor tensor);
    void WaitUntilEmpty();

    // Fails the unfinished jobs, and leaves. It must be called only once.
    void Stop();

  private:
    struct Started {
        std::shared_ptr<Job> job;
        swml_call* call;
    };

    // The caller holds the mutex.
    void StartReadyJobs();
    // The body of the thread.
    void FinishJobs();

    swml_worker* const worker_;
    Stats& stats_;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<std::shared_ptr<Job>> queued_;
    std::deque<Started> started_;
    JobId next_id_ = 0;
    bool is_stopping_ = false;
    std::thread thread_;
};

}  // namespace switchml
