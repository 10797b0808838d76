#include "job_queue.h"

#include "fatal.h"

namespace switchml {
namespace {

[[noreturn]] void FailJob(const Job& job) {
    Fatal("job " + std::to_string(job.id_) + " failed: " + swml_last_error());
}

uint64_t Read(swml_worker* worker, swml_counter counter) {
    uint64_t value;
    if (swml_read_counter(worker, counter, &value) != SWML_OK) Fatal(swml_last_error());
    return value;
}

}  // namespace

JobQueue::JobQueue(swml_worker* worker, Stats& stats)
    : worker_(worker), stats_(stats), thread_(&JobQueue::FinishJobs, this) {}

std::shared_ptr<Job> JobQueue::Submit(Tensor tensor) {
    std::lock_guard lock(mutex_);
    std::shared_ptr<Job> job(new Job(next_id_++, tensor));
    if (is_stopping_) {
        job->SetJobStatus(FAILED);
        return job;
    }
    swml_call* call;
    swml_type type = tensor.data_type == FLOAT32 ? SWML_F32 : SWML_I32;
    if (swml_allreduce_start(worker_, tensor.in_ptr, tensor.out_ptr, tensor.numel, type, SWML_SUM,
                             &call) != SWML_OK)
        FailJob(*job);
    // SwitchML runs one job at a time, so only the oldest counts as running.
    if (started_.empty()) job->SetJobStatus(RUNNING);
    started_.push_back({job, call});
    changed_.notify_all();
    return job;
}

void JobQueue::WaitUntilEmpty() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return started_.empty(); });
}

void JobQueue::Stop() {
    {
        std::lock_guard lock(mutex_);
        is_stopping_ = true;
        changed_.notify_all();
    }
    // This ends the started jobs. Unlike swml_cancel, it keeps the share for the other ranks.
    swml_leave(worker_);
    thread_.join();
}

void JobQueue::FinishJobs() {
    std::unique_lock lock(mutex_);
    for (;;) {
        changed_.wait(lock, [this] { return is_stopping_ || !started_.empty(); });
        if (started_.empty()) return;
        Started oldest = started_.front();
        lock.unlock();
        bool has_result = swml_wait(oldest.call) == SWML_OK;
        lock.lock();

        // Stop frees the worker.
        if (!is_stopping_) {
            if (!has_result) FailJob(*oldest.job);
            stats_.Add(oldest.job->tensor_.numel, Read(worker_, SWML_PACKETS_SENT),
                       Read(worker_, SWML_RETRANSMISSIONS));
        }
        oldest.job->SetJobStatus(has_result ? FINISHED : FAILED);
        started_.pop_front();
        if (!started_.empty()) started_.front().job->SetJobStatus(RUNNING);
        changed_.notify_all();
    }
}

}  // namespace switchml
