// A group's worker, from joining to leaving.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "meeting.h"
#include "request.h"

namespace swml {

// What a worker knows of its job.
struct Facts {
    std::string job;
    std::vector<swml_share> shares;
    // One for each `swml_counter`.
    std::vector<int64_t> packets = std::vector<int64_t>(SWML_IGNORED_REPLIES + 1);
};

// Any thread may use it.
class Membership {
public:
    // Without a daemon, the ranks meet at rank 0's `ip`, unless that is empty.
    Membership(Meeting meeting, std::string ip, bool announces)
        : meeting_(std::move(meeting)), ip_(std::move(ip)), announces_(announces) {}

    // It keeps a failure for `worker`. `on_posted` is as for `Meeting::all_gather`.
    void join(milliseconds timeout, const std::function<void()>& on_posted) {
        swml_options options = swml_default_options();
        options.rank = meeting_.rank();
        options.workers = meeting_.size();
        options.flags = SWML_EMBED_IF_ABLE | SWML_VERBOSE;
        options.call_timeout_ms = timeout.count();
        // The option would hide a malformed variable.
        if (uint64_t chosen = JOIN_TIMEOUT_MS;
            library->read_variable(SWML_VARIABLE_TIMEOUT_MS, &chosen) == SWML_OK)
            options.timeout_ms = std::min(chosen, options.call_timeout_ms);
        // With a daemon, the routing table says which address leads there.
        if (!ip_.empty() && !variable(SWML_VARIABLE_CONTROLLER, 0)) options.ip = ip_.c_str();
        options.context = this;
        options.should_stop = [](void* self) {
            return static_cast<Membership*>(self)->should_stop();
        };

        Exchange exchange{*this, timeout, on_posted, nullptr};
        swml_worker* joined = nullptr;
        const auto status =
            library->join_through(&options, "torch", Exchange::run, &exchange, &joined);
        // A rank's own bad settings say more than what the others did about them.
        if (status != SWML_OK && (!exchange.failure || status == SWML_ERROR_INVALID))
            exchange.failure = std::make_exception_ptr(error(status, library->last_error()));
        if (joined && announces_) library->announce(joined);

        const std::lock_guard lock(mutex_);
        failure_ = exchange.failure;
        if (joined) worker_.reset(joined, library->leave);
        // A cancellation may have come too late for joining, and too early for the worker.
        if (is_cancelled_) library->cancel(joined);
    }

    bool has_joined() const {
        const std::lock_guard lock(mutex_);
        return worker_ != nullptr;
    }

    // `join` must have returned.
    std::shared_ptr<swml_worker> worker() const {
        const std::lock_guard lock(mutex_);
        if (failure_) std::rethrow_exception(failure_);
        return worker_;
    }

    // Runs a call on this thread. Ctrl-C cancels the worker, since the memory is the program's
    // again.
    void run(const Request& request) const {
        was_interrupted = false;
        const auto status = request.run(worker().get());
        if (was_interrupted) throw python::KeyboardInterrupt();
        check(status);
    }

    const std::atomic<bool>& is_cancelled() const { return is_cancelled_; }

    void cancel() {
        const std::lock_guard lock(mutex_);
        is_cancelled_ = true;
        library->cancel(worker_.get());
    }

    // A rank waits here for the others, until `deadline` or Ctrl-C.
    void leave(Clock::time_point deadline) {
        leave_by_ = deadline;
        Facts last = facts();
        std::unique_lock lock(mutex_);
        last_facts_ = std::move(last);
        auto worker = std::move(worker_);
        lock.unlock();
        was_interrupted = false;
        worker.reset();
        if (was_interrupted) PyErr_SetInterrupt();
    }

    Facts facts() const {
        const std::lock_guard lock(mutex_);
        if (!worker_) return last_facts_;
        Facts facts{library->job(worker_.get()), {}};
        facts.shares.resize(library->read_shares(worker_.get(), nullptr, 0));
        library->read_shares(worker_.get(), facts.shares.data(), facts.shares.size());
        for (size_t counter = 0; counter < facts.packets.size(); ++counter) {
            uint64_t value = 0;
            check(library->read_counter(worker_.get(), static_cast<swml_counter>(counter), &value));
            facts.packets[counter] = static_cast<int64_t>(value);
        }
        return facts;
    }

private:
    // The ranks have met before they join, so this is only for a daemon that is still starting.
    static constexpr uint64_t JOIN_TIMEOUT_MS = 30'000;

    // The meeting as a `swml_all_gather`, through which no exception may pass.
    struct Exchange {
        const Membership& membership;
        milliseconds timeout;
        const std::function<void()>& on_posted;
        std::exception_ptr failure;

        static int run(void* context, const void* own, void* all, size_t bytes_each) {
            auto& [self, timeout, on_posted, failure] = *static_cast<Exchange*>(context);
            try {
                const auto* card = static_cast<const uint8_t*>(own);
                Bytes cards = self.meeting_.all_gather({card, card + bytes_each}, timeout,
                                                       self.is_cancelled_, on_posted);
                cards.resize(bytes_each * self.meeting_.size());
                std::copy(cards.begin(), cards.end(), static_cast<uint8_t*>(all));
                return 0;
            } catch (const std::exception&) {
                failure = std::current_exception();
                return 1;
            }
        }
    };

    bool should_stop() const {
        was_interrupted = was_interrupted || python::take_interrupt();
        return was_interrupted || is_cancelled_ || Clock::now() > leave_by_.load();
    }

    static inline thread_local bool was_interrupted = false;

    const Meeting meeting_;
    const std::string ip_;
    const bool announces_;
    std::atomic<bool> is_cancelled_ = false;
    std::atomic<Clock::time_point> leave_by_ = Clock::time_point::max();
    mutable std::mutex mutex_;
    std::shared_ptr<swml_worker> worker_;
    std::exception_ptr failure_;
    Facts last_facts_;
};

} // namespace swml
