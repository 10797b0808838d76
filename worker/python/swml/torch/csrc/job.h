// A group's job. It gives calls to the worker in the order in which they were made.
//
//   caller ──┬── blocking, alone, and needs no staging ───────────────────────── runs it
//            ├── needs no staging ───────────────────┐
//            └── starter: joins, waits, fetches ─────┴── finisher: stores ── callbacks
//
// The starter and the finisher never run Python code, and so never wait for the GIL.
#pragma once

#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <vector>

#include "call.h"
#include "membership.h"
#include "staging.h"
#include "threads.h"

namespace swml {

// Each says whether an earlier call of Gloo's or NCCL's is done, and throws if that has failed.
using Prerequisites = std::vector<std::function<bool()>>;

class Job {
public:
    Job(Meeting meeting, std::string ip, bool announces)
        : membership_(std::move(meeting), std::move(ip), announces) {}

    bool is_inherited() const { return getpid() != process_; }
    bool is_closed() const { return is_closed_; }
    Facts facts() const { return membership_.facts(); }
    void cancel() { membership_.cancel(); }

    // With an empty plan, the call only ends after its prerequisites and all earlier calls.
    void submit(const c10::intrusive_ptr<Call>& call, const Plan& plan, Prerequisites prerequisites,
                milliseconds timeout, bool is_async) {
        if (is_inherited())
            throw error(SWML_ERROR_INVALID,
                        "this process is a fork of the group's rank: make calls in that one");
        const python::WithoutGil without_gil;
        blocked_callers_ += !is_async;
        const auto unblock = c10::make_scope_exit([&] { blocked_callers_ -= !is_async; });
        std::unique_lock order(order_);
        if (is_closed_)
            throw error(SWML_ERROR_INVALID, "the group has been destroyed: make a new one");
        try {
            begin_joining(timeout);
            const bool is_direct = plan.direct && prerequisites.empty() && is_clear();
            // A blocking call of the worker's would not run beside those in progress.
            if (is_direct && !is_async && is_idle()) return run(*call, *plan.direct, timeout);

            auto task = std::make_shared<Task>(call, std::move(prerequisites), timeout);
            if (plan.stage) task->staging = plan.stage(gpus_);
            enqueue(task, is_direct);
        } catch (...) {
            // The other ranks would take this rank's next call for this one.
            cancel();
            throw;
        }
        order.unlock();
        if (!is_async) call->wait(kNoTimeout);
    }

    bool is_idle() const {
        const std::lock_guard lock(mutex_);
        return has_no_calls();
    }

    bool has_call_on(const Footprint& memory) const {
        if (is_inherited()) return false;
        const std::lock_guard lock(mutex_);
        return std::any_of(tasks_.begin(), tasks_.end(),
                           [&](const TaskPtr& task) { return task->footprint.overlaps(memory); });
    }

    // Waits for the calls that `is_awaited` picks by their footprints, and throws their error.
    template <typename Predicate> void wait_for_calls(Predicate is_awaited) const {
        std::unique_lock lock(mutex_);
        const auto last = std::find_if(tasks_.rbegin(), tasks_.rend(), [&](const auto& task) {
            return is_awaited(task->footprint);
        });
        if (last == tasks_.rend() || is_inherited()) return;
        const auto call = (*last)->call;
        lock.unlock();
        call->wait_for_end();
    }

    // Lets unfinished calls end as Gloo does, and leaves.
    void close(python::Occasion occasion, bool is_exit = false) {
        using python::Occasion;
        if (is_inherited()) return;
        const python::WithoutGil without_gil;
        // Other ranks may never match the calls of a failing program, or of a daemon thread.
        const bool is_hurried = occasion != Occasion::ordinary || (is_exit && blocked_callers_ > 0);
        const auto soon = Clock::now() + python::GRACE, never = Clock::time_point::max();
        // Callbacks may make further calls.
        for (bool has_calls = true; has_calls;) {
            wait_or_cancel(is_hurried ? soon : never);
            finisher_.drain();
            callbacks_.drain();
            const std::lock_guard order(order_);
            has_calls = !is_idle();
            is_closed_ = !has_calls;
        }
        starter_.drain();
        // That wait is long if another rank is frozen, which is a reason to press Ctrl-C.
        membership_.leave(occasion == Occasion::interrupt ? soon : never);
        const std::lock_guard order(order_);
        gpus_.free_buffers();
    }

private:
    // A callback that waits for a later call holds a thread, and that call needs another.
    static constexpr size_t MAX_CALLBACK_THREADS = 16;
    // The starter compares a call with those in progress, so it does not let them grow past this.
    static constexpr uint64_t MAX_RUNNING = 256;

    struct Task {
        Task(c10::intrusive_ptr<Call> call, Prerequisites prerequisites, milliseconds timeout)
            : footprint(call->footprint()), call(std::move(call)),
              prerequisites(std::move(prerequisites)), timeout(timeout) {}

        bool is_copied() const { return staging && !staging->is_in_place(); }

        std::optional<Gpus::Streams> streams() const {
            return staging ? staging->streams() : std::nullopt;
        }

        const Footprint footprint;
        c10::intrusive_ptr<Call> call;
        Prerequisites prerequisites;
        const milliseconds timeout;
        std::unique_ptr<Staging> staging;
        uint64_t number = 0;
        // Only the finisher uses it.
        std::exception_ptr failure;
    };
    using TaskPtr = std::shared_ptr<Task>;

    // Joining takes until the last rank comes, so the caller awaits only its turn on Gloo.
    void begin_joining(milliseconds timeout) {
        if (std::exchange(has_begun_joining_, true)) return;
        auto posted = std::make_shared<std::promise<void>>();
        const auto has_posted = posted->get_future();
        starter_.push([this, timeout, posted = std::move(posted)]() mutable {
            membership_.join(timeout, [&] { posted.reset(); });
        });
        has_posted.wait();
    }

    // Whether a call can go to the worker now, which orders calls on the same memory by itself.
    bool is_clear() const {
        const std::lock_guard lock(mutex_);
        return unstarted_ == 0 && copied_ == 0 && membership_.has_joined();
    }

    void run(Call& call, const Request& request, milliseconds timeout) {
        check(library->set_call_timeout(membership_.worker().get(), timeout.count()));
        set_caller_running(true);
        const auto guard = c10::make_scope_exit([&] { set_caller_running(false); });
        membership_.run(request);
        call.end(nullptr);
    }

    void set_caller_running(bool is_running) {
        const std::lock_guard lock(mutex_);
        is_caller_running_ = is_running;
        has_ended_.notify_all();
    }

    void enqueue(const TaskPtr& task, bool is_direct) {
        {
            const std::lock_guard lock(mutex_);
            task->number = ended_ + tasks_.size();
            tasks_.push_back(task);
            ++unstarted_;
            copied_ += task->is_copied();
        }
        if (is_direct) return start(task, false);
        starter_.push([this, task] { start(task, true); });
    }

    void start(const TaskPtr& task, bool must_wait) {
        std::exception_ptr failure;
        try {
            const auto worker = membership_.worker();
            if (must_wait) wait_for_turn(*task);
            if (task->staging) send_chunks(task, worker.get());
        } catch (const std::exception&) {
            failure = std::current_exception();
            cancel();
        }
        finisher_.push([this, task, failure]() mutable { end(task, failure); });
        const std::lock_guard lock(mutex_);
        --unstarted_;
    }

    void wait_for_turn(Task& task) {
        if (const auto streams = task.streams()) use_stream(streams->down);
        const auto pause = std::chrono::microseconds(200);
        for (const auto& is_done : std::exchange(task.prerequisites, {}))
            poll(membership_.is_cancelled(), pause, is_done);
        if (!task.staging) return;
        poll(membership_.is_cancelled(), pause, [&] { return task.staging->is_input_ready(); });

        // The worker knows nothing of copies, and so cannot order the calls that have them.
        const auto conflicts = [&](const TaskPtr& earlier) {
            return (task.is_copied() || earlier->is_copied()) &&
                   task.footprint.overlaps(earlier->footprint);
        };
        std::unique_lock lock(mutex_);
        has_ended_.wait(lock, [&] {
            const uint64_t running = task.number - ended_;
            const auto end = tasks_.begin() + static_cast<ptrdiff_t>(running);
            return running < MAX_RUNNING && std::none_of(tasks_.begin(), end, conflicts);
        });
    }

    void send_chunks(const TaskPtr& task, swml_worker* worker) {
        Staging& staging = *task->staging;
        check(library->set_call_timeout(worker, task->timeout.count()));
        staging.pack();
        for (int64_t chunk = 0; chunk < staging.chunks(); ++chunk) {
            const at::Tensor on_host = staging.reserve(chunk);
            swml_call* started = nullptr;
            try {
                check(staging.fetch(chunk, on_host).start(worker, &started));
            } catch (...) {
                // Buffers go back in order.
                finisher_.push([task] { task->staging->release(); });
                throw;
            }
            finisher_.push([=] { receive_chunk(*task, chunk, on_host, started); });
        }
    }

    static void receive_chunk(Task& task, int64_t chunk, const at::Tensor& on_host,
                              swml_call* call) {
        const swml_status status = library->wait(call);
        attempt(task, [&] {
            check(status);
            task.staging->store(chunk, on_host);
        });
        task.staging->release();
    }

    void end(const TaskPtr& task, const std::exception_ptr& failure_to_start) {
        if (!task->failure) task->failure = failure_to_start;
        std::optional<c10::Stream> stream;
        if (const auto streams = task->streams()) stream = streams->up;
        if (task->staging) {
            attempt(*task, [&] { task->staging->unpack(); });
            task->staging->end(task->failure);
        }
        const bool was_copied = task->is_copied();
        {
            const std::lock_guard lock(mutex_);
            tasks_.pop_front();
            ++ended_;
            copied_ -= was_copied;
            has_ended_.notify_all();
        }
        task->staging.reset();
        const bool has_callbacks = task->call->end(task->failure, stream);
        // The last reference to a tensor is dropped there too, since that may need the GIL.
        callbacks_.push([call = std::move(task->call), stream, has_callbacks] {
            if (stream && has_callbacks) cuda().setDevice(stream->device());
            if (has_callbacks) call->complete();
        });
    }

    // Does a step unless an earlier one has failed, and keeps its error.
    template <typename Step> static void attempt(Task& task, Step step) {
        try {
            if (!task.failure) step();
        } catch (const std::exception&) {
            task.failure = std::current_exception();
        }
    }

    // Cancelling takes this rank's share away, so calls that have ended must not cause it.
    void wait_or_cancel(Clock::time_point deadline) {
        try {
            const auto has_none = [&] { return has_no_calls(); };
            if (wait_unless_interrupted(mutex_, has_ended_, has_none, deadline)) return;
        } catch (const python::KeyboardInterrupt&) {
            // A destructor may be the caller, so Python is left to raise it.
            PyErr_SetInterrupt();
        }
        cancel();
        starter_.drain();
    }

    // It needs the lock.
    bool has_no_calls() const { return tasks_.empty() && !is_caller_running_; }

    const pid_t process_ = getpid();
    Membership membership_;
    std::atomic<int> blocked_callers_ = 0;

    // A caller holds it until its call has its place.
    std::mutex order_;
    bool has_begun_joining_ = false;
    std::atomic<bool> is_closed_ = false;
    Gpus gpus_;

    mutable std::mutex mutex_;
    std::condition_variable has_ended_;
    // The calls that have not ended, how many of them wait to start, and how many need copies.
    std::deque<TaskPtr> tasks_;
    size_t unstarted_ = 0, copied_ = 0;
    uint64_t ended_ = 0;
    bool is_caller_running_ = false;

    Threads starter_{"swml-starter", 1}, finisher_{"swml-finisher", 1};
    Threads callbacks_{"swml-callbacks", MAX_CALLBACK_THREADS};
};

} // namespace swml
