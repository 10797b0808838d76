// One allreduce, which SwitchML calls a job.
//
// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace switchml {

using JobId = uint64_t;
using Numel = uint64_t;
using clock = std::chrono::steady_clock;

enum DataType { FLOAT32, INT32 };
enum AllReduceOperation { SUM };
enum JobType { ALLREDUCE };

// Only Context::Stop makes a job FAILED. Any other failure ends the process.
enum JobStatus { INIT, QUEUED, RUNNING, FINISHED, FAILED };

// In bytes.
inline uint16_t DataTypeSize(DataType) { return 4; }

struct Tensor {
    void* in_ptr;
    void* out_ptr;
    Numel numel;
    DataType data_type;
};

class Job {
  public:
    // Returns when the job is FINISHED or FAILED.
    void WaitToComplete();
    JobStatus GetJobStatus();

    const JobId id_;
    const Tensor tensor_;
    const JobType job_type_ = ALLREDUCE;

  private:
    friend class JobQueue;
    Job(JobId id, Tensor tensor) : id_(id), tensor_(tensor) {}
    void SetJobStatus(JobStatus status);

    std::mutex mutex_;
    std::condition_variable changed_;
    JobStatus status_ = QUEUED;
};

}  // namespace switchml
