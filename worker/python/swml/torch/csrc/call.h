// The handle that PyTorch gets for a call through swml.
#pragma once

#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "footprint.h"
#include "waiting.h"

namespace swml {

using c10::ivalue::Future;

// What PyTorch's tools say of a call.
struct Label {
    int rank = 0;
    c10d::OpType type = c10d::OpType::BARRIER;
    // The profiler lists the call under it, unless it is null.
    const char* title = nullptr;
    Tensors inputs;
    uint64_t number = 0;
};

inline python::Exception unfinished_after(milliseconds timeout) {
    const auto waited = std::to_string(timeout.count()) + " ms";
    return error(SWML_ERROR_TIMEOUT, "the call has not ended within " + waited + ", and goes on");
}

// A call first *ends*: its tensors have the results, or it has failed. It is *complete* once its
// future's callbacks have run too. Other calls wait for the former, and the program for the latter.
class Call final : public c10d::Work {
public:
    Call(Label label, Tensors outputs)
        : Work(label.rank, label.type, label.title, label.inputs), inputs_(std::move(label.inputs)),
          outputs_(std::move(outputs)), number_(label.number) {}

    Footprint footprint() const { return Footprint(inputs_, outputs_); }

    // Returns whether `complete` must follow. The results of a GPU have come on `stream`.
    bool end(const std::exception_ptr& failure, std::optional<c10::Stream> stream = {}) {
        {
            const std::lock_guard lock(mutex_);
            has_ended_ = true;
            exception_ = failure;
            stream_ = stream;
            cv_.notify_all();
            if (future_ || outcome_) return true;
        }
        finish(failure);
        return false;
    }

    // Runs the program's callbacks, which may take long and wait for later calls.
    void complete() {
        std::unique_lock lock(mutex_);
        completing_thread_ = std::this_thread::get_id();
        const auto [future, outcome] = std::pair(future_, outcome_);
        lock.unlock();
        if (outcome && !outcome->completed()) deliver_outcome(*outcome);
        if (future && !future->completed()) deliver_results(*future);
        finish(exception());
    }

    void wait_for_end() {
        wait_unless_interrupted(mutex_, cv_, [&] { return has_ended_; });
        if (const auto failure = exception()) std::rethrow_exception(failure);
    }

    bool wait(milliseconds timeout) override {
        const auto is_over = [&] {
            return completed_ || completing_thread_ == std::this_thread::get_id();
        };
        const bool is_endless =
            timeout <= kNoTimeout || timeout > milliseconds(SWML_MAX_TIMEOUT_MS);
        const auto deadline = is_endless ? Clock::time_point::max() : Clock::now() + timeout;
        if (!wait_unless_interrupted(mutex_, cv_, is_over, deadline))
            throw unfinished_after(timeout);
        synchronize();
        if (const auto failure = exception()) std::rethrow_exception(failure);
        return true;
    }

    bool isCompleted() override {
        const std::lock_guard lock(mutex_);
        // Whoever has waited for the future must not hear otherwise.
        return completed_ || (future_ && future_->completed());
    }

    Tensors result() override {
        wait_for_end();
        return outputs_;
    }

    c10::intrusive_ptr<Future> getFuture() override {
        std::vector<at::Device> gpus;
        if (!outputs_.empty() && outputs_[0].is_cuda()) gpus.push_back(outputs_[0].device());
        return share(future_, c10::ListType::ofTensors(), gpus, &Call::deliver_results);
    }

    c10::intrusive_ptr<Future> getFutureResult() override {
        return share(outcome_, c10::AnyEnumType::get(), {}, &Call::deliver_outcome);
    }

#ifdef HAS_hasFutureResult
    bool hasFutureResult() const override { return true; }
#endif

    uint64_t getSequencenumber() const override { return number_; }

private:
    // Futures are made on demand, since a call without one needs no further thread.
    c10::intrusive_ptr<Future> share(c10::intrusive_ptr<Future>& kept, const c10::TypePtr& type,
                                     const std::vector<at::Device>& gpus,
                                     void (Call::*deliver)(Future&) const) {
        auto made = c10::make_intrusive<Future>(type, gpus);
        if (const std::lock_guard lock(mutex_); kept || !has_ended_)
            return kept ? kept : kept = made;
        (this->*deliver)(*made);
        return made;
    }

    void deliver_results(Future& future) const {
        if (const auto failure = exception()) return future.setError(failure);
        // The future makes its users wait for the current stream, and ours has nothing to wait for.
        const c10::OptionalStreamGuard guard(stream_);
        future.markCompleted(outputs_);
    }

    void deliver_outcome(Future& future) const {
        const auto outcome = exception() ? c10d::WorkResult::COMM_ERROR : c10d::WorkResult::SUCCESS;
        future.markCompleted(static_cast<int64_t>(outcome));
    }

    const Tensors inputs_, outputs_;
    const uint64_t number_;
    bool has_ended_ = false;
    std::optional<c10::Stream> stream_;
    std::thread::id completing_thread_;
    c10::intrusive_ptr<Future> future_, outcome_;
};

} // namespace swml
