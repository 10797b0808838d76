// Turns jobs into swml's calls, and gives each job its status when its call ends.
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

    // The body of the thread.
    void FinishJobs();

    swml_worker* const worker_;
    Stats& stats_;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<Started> started_;
    JobId next_id_ = 0;
    bool is_stopping_ = false;
    std::thread thread_;
};

}  // namespace switchml
