// The handle for a call that is in a CUDA stream. As with NCCL, streams wait for it and the CPU
// does not.
#pragma once

#include <memory>
#include <utility>

#include "call.h"
#include "handover.h"

namespace swml {

class StreamWork final : public c10d::Work {
public:
    StreamWork(const Label& label, Tensors outputs, std::shared_ptr<Failure> failure)
        : Work(label.rank, label.type, label.title, label.inputs), outputs_(std::move(outputs)),
          number_(label.number), failure_(std::move(failure)) {}

    // The call's last step is now in the current stream, and `end` behind it.
    void set_end(std::shared_ptr<c10::Event> end) {
        end_ = std::move(end);
        future_ = c10::make_intrusive<Future>(c10::ListType::ofTensors(),
                                              std::vector{outputs_[0].device()});
        future_->markCompleted(outputs_);
        finish();
    }

    bool wait(milliseconds timeout) override {
        end_->block(cuda().getStream(outputs_[0].device()));
        synchronize();
        // NCCL too has the CPU wait if there is a timeout.
        if (timeout > kNoTimeout) wait_on_cpu(timeout);
        failure_->raise();
        return true;
    }

    bool isCompleted() override { return end_->query(); }
    bool isSuccess() const override { return !failure_->get(); }
    std::exception_ptr exception() const override { return failure_->get(); }
    Tensors result() override { return outputs_; }
    c10::intrusive_ptr<Future> getFuture() override { return future_; }
    uint64_t getSequencenumber() const override { return number_; }

private:
    void wait_on_cpu(milliseconds timeout) {
        const python::WithoutGil without_gil;
        const auto began = Clock::now();
        while (!isCompleted()) {
            if (std::chrono::duration_cast<milliseconds>(Clock::now() - began) > timeout)
                throw unfinished_after(timeout);
            std::this_thread::sleep_for(milliseconds(1));
        }
    }

    const Tensors outputs_;
    const uint64_t number_;
    const std::shared_ptr<Failure> failure_;
    std::shared_ptr<c10::Event> end_;
    c10::intrusive_ptr<Future> future_;
};

} // namespace swml
