// A queue of tasks, with threads that start when there is work for them.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

namespace swml {

// Tasks begin in order, and must not throw. The threads are detached and share the queue, because a
// task may drop the last reference to their owner.
class Threads {
public:
    Threads(const char* name, size_t most) : name_(name), most_(most) {}
    Threads(const Threads&) = delete;

    ~Threads() {
        const std::lock_guard lock(queue_->mutex);
        queue_->is_closed = true;
        queue_->has_work.notify_all();
    }

    void push(std::function<void()> task) {
        {
            const std::lock_guard lock(queue_->mutex);
            if (queue_->unfinished >= threads_ && threads_ < most_) {
                std::thread(serve, queue_, name_).detach();
                ++threads_;
            }
            queue_->tasks.push_back(std::move(task));
            ++queue_->unfinished;
        }
        queue_->has_work.notify_one();
    }

    // Waits for all tasks but the caller's own.
    void drain() {
        const size_t own = served == queue_.get() ? 1 : 0;
        std::unique_lock lock(queue_->mutex);
        queue_->has_finished.wait(lock, [&] { return queue_->unfinished <= own; });
    }

private:
    struct Queue {
        std::mutex mutex;
        std::condition_variable has_work, has_finished;
        std::deque<std::function<void()>> tasks;
        size_t unfinished = 0;
        bool is_closed = false;
    };

    static void serve(const std::shared_ptr<Queue>& queue, const char* name) {
        pthread_setname_np(pthread_self(), name);
        served = queue.get();
        std::unique_lock lock(queue->mutex);
        while (true) {
            queue->has_work.wait(lock, [&] { return queue->is_closed || !queue->tasks.empty(); });
            if (queue->tasks.empty()) return;
            auto task = std::move(queue->tasks.front());
            queue->tasks.pop_front();
            lock.unlock();
            task();
            // Freeing a tensor may wait for the GIL, so that too happens outside the lock.
            task = nullptr;
            lock.lock();
            --queue->unfinished;
            queue->has_finished.notify_all();
        }
    }

    static inline thread_local const Queue* served = nullptr;
    const std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
    const char* name_;
    size_t most_, threads_ = 0;
};

} // namespace swml
