#include "switchml/context.h"

#include <stdexcept>

#include "fatal.h"
#include "job_queue.h"

namespace switchml {
namespace {

swml_worker* Join(const GeneralConfig& general) {
    std::string controller =
        general.controller_ip_str + ":" + std::to_string(general.controller_port);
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
