// What the files of the stand-in for CUDA and NCCL share. standin.py says what it simulates.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

// The values are those of CUDA's runtime.
enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    INVALID_DEVICE = 101,
    NO_KERNEL = 209,
    INVALID_HANDLE = 400,
    NOT_READY = 600
};

constexpr int DEVICES = 2;

// Adds a line to what tests can read.
void note(const std::string &line);

// As in CUDA, a call that needs a context makes one on its thread's device, which this returns.
int make_context();

using Task = std::function<void()>;
struct Stream;

// A place in a stream. An empty one has been passed.
struct Mark {
    Stream *stream = nullptr;
    uint64_t tasks = 0;
};

Stream *default_stream(int device);
// A null stream is the default one of the thread's device.
Mark enqueue(Stream *stream, Task task);
void wait_for(Mark mark);
// Its device and its handle.
std::string describe(Stream *stream);
extern "C" Status cudaDeviceSynchronize();

// Where the bytes behind a pointer of any kind really are.
extern "C" char *standin_bytes(const void *pointer);

// Converts host values between two of PyTorch's scalar types.
void convert(void *target, int target_type, void *source, int source_type, int64_t count);
