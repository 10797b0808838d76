#include "switchml/job.h"

namespace switchml {

void Job::WaitToComplete() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return status_ == FINISHED || status_ == FAILED; });
}

JobStatus Job::GetJobStatus() {
    std::lock_guard lock(mutex_);
    return status_;
}

void Job::SetJobStatus(JobStatus status) {
    std::lock_guard lock(mutex_);
    status_ = status;
    changed_.notify_all();
}

}  // namespace switchml
