// The two ways to wait: the program's threads until Ctrl-C, and ours until a cancellation.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "worker.h"

namespace swml {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// Returns whether `is_ready` has become true by `deadline`. Ctrl-C throws.
template <typename Predicate>
bool wait_unless_interrupted(std::mutex& mutex, std::condition_variable& changed,
                             Predicate is_ready,
                             Clock::time_point deadline = Clock::time_point::max()) {
    const python::WithoutGil without_gil;
    while (true) {
        const auto until = std::min(deadline, Clock::now() + milliseconds(100));
        if (std::unique_lock lock(mutex); changed.wait_until(lock, until, is_ready)) return true;
        if (python::take_interrupt()) throw python::KeyboardInterrupt();
        if (until == deadline) return false;
    }
}

// Asks until `is_ready`, since nothing ends the waits of PyTorch's stores, works and events.
template <typename Predicate>
void poll(const std::atomic<bool>& is_cancelled, Clock::duration longest_pause,
          Predicate is_ready) {
    for (const auto began = Clock::now(); !is_ready();) {
        std::this_thread::sleep_for(std::min((Clock::now() - began) / 16, longest_pause));
        if (is_cancelled) throw error(SWML_ERROR_CANCELLED, "the group was aborted or destroyed");
    }
}

} // namespace swml
