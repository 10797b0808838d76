// The tables that NCCL looks for in a plugin, written from its documented contract.
// They share nothing with the plugin's own definitions, so that one mistake cannot be in both.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nccl {

enum Result : int { success = 0, system_error = 2, invalid_usage = 5, remote_error = 6 };
enum Type : int { i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16, f8e4m3, f8e5m2, types };
enum Op : int { sum, product, max, min, ops };
enum Memory : int { host_memory = 1, cuda_memory = 2 };

constexpr size_t HANDLE_BYTES = 128;

using Logger = void (*)(int level, unsigned long subsystems, const char* file, int line,
                        const char* format, ...);
// A function that these drivers never call.
using Unused = void (*)();

template <int MERGED> struct CommonProperties {
    const char *name, *pci_path;
    uint64_t guid;
    int memory_kinds, is_registration_global, forces_flush, megabits, port;
    float latency;
    int max_comms, max_receives, offload_type, offload_version, merged_count, merged[MERGED];
    size_t max_message_bytes, max_collective_bytes;
};

template <int VERSION> struct Properties;
template <> struct Properties<10> : CommonProperties<4> {};
template <> struct Properties<11> : CommonProperties<4> {
    int max_multi_request;
};
template <> struct Properties<12> : CommonProperties<8> {
    int max_multi_request;
    int16_t rail, plane;
};

struct Config {
    int traffic_class = -1;
};

// Every version of ncclNet has these, after `connect`.
struct NetCalls {
    Result (*accept)(void* listener, void** receiver, void** device_handle);
    Result (*reg_mr)(void* comm, void* data, size_t size, Memory kind, void** region);
    Unused reg_mr_dma_buf;
    Result (*dereg_mr)(void* comm, void* region);
    Result (*isend)(void* sender, void* data, size_t size, int tag, void* region, void* profile,
                    void** request);
    Result (*irecv)(void* receiver, int count, void** data, size_t* sizes, int* tags,
                    void** regions, void** profiles, void** request);
    Result (*iflush)(void* receiver, int count, void** data, int* sizes, void** regions,
                     void** request);
    Result (*test)(void* request, int* is_done, int* sizes);
    Result (*close_send)(void* sender);
    Result (*close_recv)(void* receiver);
    Result (*close_listen)(void* listener);
    Unused get_device_mr, irecv_consumed, make_v_device;
};

template <int VERSION> struct Net {
    const char* name;
    Result (*init)(void** context, uint64_t comm_id, Config* config, Logger logger, Unused profiler);
    Result (*devices)(int* count);
    Result (*get_properties)(int device, Properties<VERSION>* properties);
    Result (*listen)(void* context, int device, void* handle, void** listener);
    Result (*connect)(void* context, int device, void* handle, void** sender, void** device_handle);
    NetCalls calls;
    Result (*finalize)(void* context);
    Unused set_net_attr;
};

template <> struct Net<10> {
    const char* name;
    Result (*init)(Logger logger, Unused profiler);
    Result (*devices)(int* count);
    Result (*get_properties)(int device, Properties<10>* properties);
    Result (*listen)(int device, void* handle, void** listener);
    Result (*connect)(int device, Config* config, void* handle, void** sender,
                      void** device_handle);
    NetCalls calls;
};

// Every version of ncclCollNet has these, after `listen`.
struct CollNetCalls {
    Result (*connect)(void** handles, int ranks, int rank, void* listener, void** comm);
    Result (*reduce_support)(Type type, Op op, int* is_supported);
    Result (*reg_mr)(void* comm, void* data, size_t size, Memory kind, void** region);
    Unused reg_mr_dma_buf;
    Result (*dereg_mr)(void* comm, void* region);
    Result (*iallreduce)(void* comm, void* input, void* output, size_t count, Type type, Op op,
                         void* input_region, void* output_region, void** request);
    Unused iallgather, ireducescatter;
    Result (*iflush)(void* comm, void* data, int size, void* region, void** request);
    Result (*test)(void* request, int* is_done, int* size);
    Result (*close_coll)(void* comm);
    Result (*close_listen)(void* listener);
    Unused make_v_device;
};

template <int VERSION> struct CollNet {
    const char* name;
    Result (*init)(void** context, uint64_t comm_id, Logger logger);
    Result (*devices)(int* count);
    Result (*get_properties)(int device, Properties<VERSION>* properties);
    Result (*listen)(void* context, int device, void* handle, void** listener);
    CollNetCalls calls;
    Result (*finalize)(void* context);
};

template <> struct CollNet<10> {
    const char* name;
    Result (*init)(Logger logger);
    Result (*devices)(int* count);
    Result (*get_properties)(int device, Properties<10>* properties);
    Result (*listen)(int device, void* handle, void** listener);
    CollNetCalls calls;
};

// Version 1 has no logger, and a caller may pass one all the same.
struct Env {
    const char* name;
    Result (*init)(uint8_t major, uint8_t minor, uint8_t patch, const char* suffix, Logger logger);
    Result (*finalize)();
    const char* (*get_env)(const char* name);
};

// Version 4.
struct Tuner {
    const char* name;
    Result (*init)(size_t ranks, size_t nodes, Logger logger, void** context);
    Result (*get_coll_info)(void* context, int collective, size_t bytes, int pipelined, float* costs,
                            int algorithms, int protocols, int is_registered, int* channels);
    Result (*destroy)(void* context);
};

} // namespace nccl
