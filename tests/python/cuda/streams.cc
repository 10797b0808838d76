// A stream is a thread with a queue, and an event is a place in one.
#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "standin.h"

struct Stream {
    int device = 0;
    std::atomic<int> is_capturing = 0;
    std::deque<Task> queue;
    uint64_t enqueued = 0, finished = 0;
    std::condition_variable changed;
};

namespace {
struct Event {
    int device;
    Mark mark;
};

// Streams are never freed, since their threads run until the process ends.
std::mutex lock;
std::array<Stream *, DEVICES> default_streams;
std::vector<Stream *> used_streams;

Stream *create_stream(int device) {
    auto *stream = new Stream;
    stream->device = device;
    return stream;
}

Stream *resolve(Stream *handle) {
    return handle != nullptr ? handle : default_stream(make_context());
}

void serve(Stream *stream) {
    std::unique_lock guard(lock);
    for (;;) {
        stream->changed.wait(guard, [&] { return !stream->queue.empty(); });
        const Task task = std::move(stream->queue.front());
        stream->queue.pop_front();
        guard.unlock();
        task();
        guard.lock();
        stream->finished++;
        stream->changed.notify_all();
    }
}

Mark end_of(Stream *handle) {
    Stream *stream = resolve(handle);
    const std::lock_guard guard(lock);
    return {stream, stream->enqueued};
}

Mark mark_of(const Event *event) {
    const std::lock_guard guard(lock);
    return event->mark;
}

Status query(Mark mark) {
    const std::lock_guard guard(lock);
    return mark.stream == nullptr || mark.stream->finished >= mark.tasks ? SUCCESS : NOT_READY;
}
}  // namespace

Stream *default_stream(int device) {
    const std::lock_guard guard(lock);
    Stream *&stream = default_streams.at(device);
    if (stream == nullptr)
        stream = create_stream(device);
    return stream;
}

Mark enqueue(Stream *stream, Task task) {
    stream = resolve(stream);
    const std::lock_guard guard(lock);
    // PyTorch makes over a hundred streams and uses few.
    if (stream->enqueued == 0) {
        used_streams.push_back(stream);
        std::thread(serve, stream).detach();
    }
    stream->queue.push_back(std::move(task));
    stream->changed.notify_all();
    return {stream, ++stream->enqueued};
}

void wait_for(Mark mark) {
    std::unique_lock guard(lock);
    if (mark.stream != nullptr)
        mark.stream->changed.wait(guard, [&] { return mark.stream->finished >= mark.tasks; });
}

std::string describe(Stream *stream) {
    return std::to_string(resolve(stream)->device) + " " +
           std::to_string(reinterpret_cast<uintptr_t>(stream));
}

extern "C" {
Status cudaStreamCreateWithPriority(Stream **stream, unsigned, int) {
    *stream = create_stream(make_context());
    return SUCCESS;
}

Status cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -3;
    return SUCCESS;
}

Status cudaStreamQuery(Stream *stream) { return query(end_of(stream)); }
Status cudaStreamSynchronize(Stream *stream) { return wait_for(end_of(stream)), SUCCESS; }

Status cudaDeviceSynchronize() {
    const int device = make_context();
    std::vector<Mark> ends;
    std::unique_lock guard(lock);
    for (Stream *stream : used_streams)
        if (stream->device == device)
            ends.push_back({stream, stream->enqueued});
    guard.unlock();
    for (const Mark end : ends)
        wait_for(end);
    return SUCCESS;
}

Status cudaLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    enqueue(stream, [=] { function(argument); });
    return SUCCESS;
}

Status cuMemHostGetDevicePointer_v2(void **on_device, void *on_host, unsigned) {
    return *on_device = on_host, SUCCESS;
}

Status cuStreamWriteValue32_v2(Stream *stream, std::atomic<uint32_t> *word, uint32_t value,
                               unsigned) {
    enqueue(stream, [=] { *word = value; });
    return SUCCESS;
}

Status cuStreamWaitValue32_v2(Stream *stream, const std::atomic<uint32_t> *word, uint32_t value,
                              unsigned) {
    enqueue(stream, [=] {
        while (*word < value)
            std::this_thread::sleep_for(std::chrono::microseconds(200));
    });
    return SUCCESS;
}

Status cudaStreamWaitEvent(Stream *stream, Event *event, unsigned) {
    enqueue(stream, [mark = mark_of(event)] { wait_for(mark); });
    return SUCCESS;
}

Status cudaEventCreateWithFlags(Event **event, unsigned) {
    *event = new Event{make_context(), {}};
    return SUCCESS;
}

Status cudaEventRecord(Event *event, Stream *stream) {
    const Mark end = end_of(stream);
    if (end.stream->device != event->device)
        return INVALID_HANDLE;
    const std::lock_guard guard(lock);
    event->mark = end;
    return SUCCESS;
}

Status cudaEventRecordWithFlags(Event *event, Stream *stream, unsigned) {
    return cudaEventRecord(event, stream);
}
Status cudaEventQuery(Event *event) { return query(mark_of(event)); }
Status cudaEventSynchronize(Event *event) { return wait_for(mark_of(event)), SUCCESS; }
Status cudaEventElapsedTime(float *milliseconds, Event *, Event *) {
    return *milliseconds = 1, SUCCESS;
}
Status cudaEventDestroy(Event *event) { return delete event, SUCCESS; }

// A stream only says that it captures. Its work still runs, and there is no graph.
void standin_set_capturing(Stream *stream, int is_capturing) {
    resolve(stream)->is_capturing = is_capturing;
}
Status cudaStreamIsCapturing(Stream *stream, int *status) {
    return *status = resolve(stream)->is_capturing, SUCCESS;
}

Status cudaStreamGetCaptureInfo(Stream *stream, int *status, uint64_t *id, void **graph) {
    if (id != nullptr)
        *id = 1;
    if (graph != nullptr)
        *graph = resolve(stream);
    return cudaStreamIsCapturing(stream, status);
}

Status cudaThreadExchangeStreamCaptureMode(int *) { return SUCCESS; }
Status cudaUserObjectCreate() { return SUCCESS; }
Status cudaGraphRetainUserObject() { return SUCCESS; }
}
