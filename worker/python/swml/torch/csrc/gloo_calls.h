// Gloo's unfinished calls, for which a later one of ours on the same memory must wait.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <list>
#include <memory>
#include <mutex>

#include "footprint.h"
#include "gpu.h"
#include "job.h"

namespace swml {

// It keeps neither a call's handle nor its future, since those would keep its tensors.
class GlooCalls {
public:
    void add(Footprint footprint, c10d::Work& work) {
        c10::intrusive_ptr<Future> future;
        try {
            future = work.getFuture();
        } catch (const c10::Error&) {
            // Such a call does its last step in the program's own wait.
            return;
        }
        const auto gpu = footprint.gpu();
        const auto call = std::make_shared<GlooCall>(std::move(footprint));
        future->addCallback([call, gpu](const Future& ended) {
            call->failure = ended.exception_ptr();
            // A callback's stream is behind Gloo's last copy, which has begun.
            if (gpu) synchronize(cuda().getStream(*gpu));
            call->has_ended = true;
        });
        const std::lock_guard lock(mutex_);
        forget_finished();
        calls_.push_back(call);
    }

    Prerequisites overlapping(const Footprint& footprint) {
        Prerequisites all;
        const std::lock_guard lock(mutex_);
        forget_finished();
        for (const auto& call : calls_) {
            if (call->has_ended || !call->footprint.overlaps(footprint)) continue;
            all.emplace_back([call] {
                if (!call->has_ended) return false;
                if (call->failure) std::rethrow_exception(call->failure);
                return true;
            });
        }
        return all;
    }

private:
    struct GlooCall {
        explicit GlooCall(Footprint footprint) : footprint(std::move(footprint)) {}

        const Footprint footprint;
        std::exception_ptr failure;
        std::atomic<bool> has_ended = false;
    };

    // Calls end nearly in order, so this need not look behind the first that has not.
    void forget_finished() {
        while (!calls_.empty() && calls_.front()->has_ended) calls_.pop_front();
    }

    std::mutex mutex_;
    std::list<std::shared_ptr<GlooCall>> calls_;
};

} // namespace swml
