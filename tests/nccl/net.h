// Any version of ncclNet, and the way in which NCCL sets its comms up.
#pragma once

#include <array>
#include <cstring>
#include <functional>

#include "plugin.h"

namespace nccl {

using Handle = std::array<char, HANDLE_BYTES>;

// `NCCL_NET_MAX_REQUESTS`.
constexpr size_t MAX_REQUESTS = 32;

class Network : public NetCalls {
public:
    // It lists the devices, as NCCL does.
    Network(const Plugin& plugin, int version, Config config = {}) : NetCalls(), config_(config) {
        if (version == 10)
            start(plugin.table<Net<10>>("ncclNetPlugin", version));
        else if (version == 11)
            start(plugin.table<Net<11>>("ncclNetPlugin", version));
        else
            start(plugin.table<Net<12>>("ncclNetPlugin", version));
    }
    Network(const Network&) = delete;
    Network& operator=(const Network&) = delete;
    ~Network() { check(finalize_(), "finalize"); }

    void* listen(Handle& handle) const {
        void* listener = nullptr;
        handle.fill('?');
        check(listen_(handle.data(), &listener), "listen");
        return listener;
    }

    // These two leave `comm` null until it is ready.
    void try_connect(Handle& handle, void*& comm) const {
        void* offload = nullptr;
        if (comm == nullptr) check(connect_(handle.data(), &comm, &offload), "connect");
        require(offload == nullptr, "no device offload");
    }

    void try_accept(void* listener, void*& comm) const {
        if (comm == nullptr) check(accept(listener, &comm, nullptr), "accept");
    }

    void* try_send(void* comm, char* data, size_t size) const {
        void* request = preset();
        check(isend(comm, data, size, 0, nullptr, nullptr, &request), "isend");
        return request;
    }

    void* try_receive(void* comm, char* data, size_t size) const {
        void *request = preset(), *start = data, *region = nullptr;
        int tag = 0;
        check(irecv(comm, 1, &start, &size, &tag, &region, nullptr, &request), "irecv");
        return request;
    }

    bool is_done(void* request, int* size = nullptr) const {
        int is_done = -1;
        check(test(request, &is_done, size), "test");
        return is_done != 0;
    }

    void wait(void* request) const {
        while (!is_done(request)) std::this_thread::yield();
    }

private:
    // NCCL may put `NCCL_NET_OPTIONAL_RECV_COMPLETION` where the request will go.
    static void* preset() {
        return reinterpret_cast<void*>(1); // NOLINT(performance-no-int-to-ptr)
    }

    template <int VERSION> void start(const Net<VERSION>& net) {
        require(std::string(net.name) == "swml", "the name swml");
        static_cast<NetCalls&>(*this) = net.calls;
        if constexpr (VERSION == 10) {
            check(net.init(log, nullptr), "init");
            listen_ = [&](auto... rest) { return net.listen(0, rest...); };
            connect_ = [&](auto... rest) { return net.connect(0, &config_, rest...); };
        } else {
            check(net.init(&context_, 1, &config_, log, nullptr), "init");
            listen_ = [&](auto... rest) { return net.listen(context_, 0, rest...); };
            connect_ = [&](auto... rest) { return net.connect(context_, 0, rest...); };
            finalize_ = [&] { return net.finalize(context_); };
        }
        int count = 0;
        check(net.devices(&count), "devices");
        for (int device = 0; device < count; device++) {
            Properties<VERSION> it{};
            check(net.get_properties(device, &it), "getProperties");
            require(it.memory_kinds == host_memory && it.max_receives == 1, "host memory, singly");
            require(it.max_message_bytes == 1U << 30, "messages of up to 1 GiB");
            say("device " + std::string(it.name) + " " + std::to_string(it.megabits) + " " +
                (it.pci_path != nullptr ? it.pci_path : "virtual"));
        }
    }

    Config config_;
    void* context_ = nullptr;
    std::function<Result(void*, void**)> listen_;
    std::function<Result(void*, void**, void**)> connect_;
    std::function<Result()> finalize_ = [] { return success; };
};

// A comm to the next rank, and one from the previous rank.
struct Channel {
    void *sender = nullptr, *receiver = nullptr;
};

// One thread has all of them under way at once.
inline std::vector<Channel> open_ring(const Network& net, Bootstrap& bootstrap, size_t count) {
    std::vector<Handle> handles(count);
    std::vector<void*> listeners(count);
    for (size_t i = 0; i < count; i++) listeners[i] = net.listen(handles[i]);
    const auto all = bootstrap.all_gather({handles[0].data(), count * HANDLE_BYTES});
    const auto& next = all[(bootstrap.rank() + 1) % bootstrap.ranks()];
    std::memcpy(handles.data(), next.data(), next.size());
    std::vector<Channel> channels(count);
    for (size_t ready = 0; ready < count; std::this_thread::yield()) {
        ready = 0;
        for (size_t i = 0; i < count; i++) {
            net.try_connect(handles[i], channels[i].sender);
            net.try_accept(listeners[i], channels[i].receiver);
            if (channels[i].sender != nullptr && channels[i].receiver != nullptr) ready++;
        }
    }
    for (void* listener : listeners) check(net.close_listen(listener), "closeListen");
    return channels;
}

inline void close_ring(const Network& net, const std::vector<Channel>& channels) {
    for (const Channel& channel : channels) {
        check(net.close_send(channel.sender), "closeSend");
        check(net.close_recv(channel.receiver), "closeRecv");
    }
}

inline long count_files(const char* directory) {
    return std::distance(std::filesystem::directory_iterator(directory), {});
}
inline long descriptors() { return count_files("/proc/self/fd"); }
inline long threads() { return count_files("/proc/self/task"); }

} // namespace nccl
