#include "switchml/context.h"

#include <swml.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <stdexcept>

namespace switchml {
namespace {

// Ends the process. Destructors are skipped, since the program's other threads are still running.
[[noreturn]] void Fatal(const std::string& problem) {
    std::fflush(stdout);
    std::fprintf(stderr, "switchml: %s\n", problem.c_str());
    std::_Exit(EXIT_FAILURE);
}

[[noreturn]] void FailJob(const Job& job) {
    Fatal("job " + std::to_string(job.id_) + " failed: " + swml_last_error());
}

uint64_t Read(swml_worker* worker, swml_counter counter) {
    uint64_t value;
    if (swml_read_counter(worker, counter, &value) != SWML_OK) Fatal(swml_last_error());
    return value;
}

swml_worker* Join(const GeneralConfig& general) {
    std::string host = general.controller_ip_str;
    if (host.find(':') != std::string::npos && host[0] != '[') host = "[" + host + "]";
    std::string controller = host + ":" + std::to_string(general.controller_port);
    swml_options options = swml_default_options();
    // The variable can name several daemons, which the file cannot.
    uint64_t has_variable = 0;
    swml_read_variable(SWML_VARIABLE_CONTROLLER, &has_variable);
    options.controller = has_variable ? nullptr : controller.c_str();
    options.rank = general.rank;
    options.workers = general.num_workers;
    // SwitchML lets a rank be as late as it likes. One that dies is reported at once.
    options.call_timeout_ms = SWML_MAX_TIMEOUT_MS;
    options.flags = SWML_EMBED_IF_ABLE;
    swml_worker* worker;
    if (swml_join(&options, &worker) != SWML_OK) Fatal(swml_last_error());
    return worker;
}

// A forked child has none of the threads that Stop waits for.
void StopAtExit() {
    static const pid_t owner = getpid();
    std::atexit([] {
        if (getpid() == owner) Context::GetInstance().Stop();
    });
}

}  // namespace

// Turns jobs into swml's calls, and gives each job its status when its call ends.
class JobQueue {
  public:
    // It takes the worker over.
    JobQueue(swml_worker* worker, Stats& stats)
        : worker_(worker), stats_(stats), thread_(&JobQueue::FinishJobs, this) {}

    std::shared_ptr<Job> Submit(Tensor tensor) {
        std::lock_guard lock(mutex_);
        std::shared_ptr<Job> job(new Job(next_id_++, tensor));
        if (is_stopping_) {
            job->SetJobStatus(FAILED);
            return job;
        }
        swml_call* call;
        swml_type type = tensor.data_type == FLOAT32 ? SWML_F32 : SWML_I32;
        if (swml_allreduce_start(worker_, tensor.in_ptr, tensor.out_ptr, tensor.numel, type,
                                 SWML_SUM, &call) != SWML_OK)
            FailJob(*job);
        // SwitchML runs one job at a time, so only the oldest counts as running.
        if (started_.empty()) job->SetJobStatus(RUNNING);
        started_.emplace_back(job, call);
        changed_.notify_all();
        return job;
    }

    void WaitUntilEmpty() {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [this] { return started_.empty(); });
    }

    // Fails the unfinished jobs, and leaves. It must be called only once.
    void Stop() {
        {
            std::lock_guard lock(mutex_);
            is_stopping_ = true;
            changed_.notify_all();
        }
        // This ends the started jobs. Unlike swml_cancel, it keeps the share for the other ranks.
        swml_leave(worker_);
        thread_.join();
    }

  private:
    void FinishJobs() {
        std::unique_lock lock(mutex_);
        for (;;) {
            changed_.wait(lock, [this] { return is_stopping_ || !started_.empty(); });
            if (started_.empty()) return;
            auto [job, call] = started_.front();
            lock.unlock();
            bool has_result = swml_wait(call) == SWML_OK;
            lock.lock();

            // Stop frees the worker.
            if (!is_stopping_) {
                if (!has_result) FailJob(*job);
                stats_.Add(job->tensor_.numel, Read(worker_, SWML_PACKETS_SENT),
                           Read(worker_, SWML_RETRANSMISSIONS));
            }
            job->SetJobStatus(has_result ? FINISHED : FAILED);
            started_.pop_front();
            if (!started_.empty()) started_.front().first->SetJobStatus(RUNNING);
            changed_.notify_all();
        }
    }

    swml_worker* const worker_;
    Stats& stats_;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<std::pair<std::shared_ptr<Job>, swml_call*>> started_;
    JobId next_id_ = 0;
    bool is_stopping_ = false;
    std::thread thread_;
};

Context& Context::GetInstance() {
    // It is never destroyed, since the destructors of the program's own statics may use it.
    static Context& instance = *new Context;
    return instance;
}

bool Context::Start(Config* config) {
    std::lock_guard lock(mutex_);
    if (state_ != CREATED) return false;
    state_ = STARTING;
    try {
        if (config) {
            config_ = *config;
        } else if (!config_.LoadFromFile()) {
            Fatal("cannot start without a configuration: write a switchml.cfg");
        }
        config_.Validate();
    } catch (const std::invalid_argument& error) {
        Fatal(error.what());
    }
    queue_ = new JobQueue(Join(config_.general_), stats_);
    StopAtExit();
    state_ = RUNNING;
    return true;
}

void Context::Stop() {
    std::lock_guard lock(mutex_);
    if (state_ != RUNNING) return;
    state_ = STOPPING;
    queue_->Stop();
    state_ = STOPPED;
}

std::shared_ptr<Job> Context::AllReduceAsync(void* in_ptr, void* out_ptr, uint64_t numel,
                                             DataType data_type, AllReduceOperation operation) {
    if (state_ != RUNNING) Fatal("a job must be submitted between Start() and Stop()");
    if ((data_type != FLOAT32 && data_type != INT32) || operation != SUM)
        Fatal("a job must be a SUM of FLOAT32 or INT32");
    return queue_->Submit({in_ptr, out_ptr, numel, data_type});
}

std::shared_ptr<Job> Context::AllReduce(void* in_ptr, void* out_ptr, uint64_t numel,
                                        DataType data_type, AllReduceOperation operation) {
    auto job = AllReduceAsync(in_ptr, out_ptr, numel, data_type, operation);
    job->WaitToComplete();
    return job;
}

void Context::WaitForAllJobs() {
    if (state_ >= RUNNING) queue_->WaitUntilEmpty();
}

Context::ContextState Context::GetContextState() { return state_; }

const Config& Context::GetConfig() { return config_; }

Stats& Context::GetStats() { return stats_; }

}  // namespace switchml
