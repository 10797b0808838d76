// How NCCL's communicators begin, pass messages and end.
#include "communicator.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <thread>

namespace {
struct UniqueId {
    std::array<char, 128> name;
};

std::string message(const std::string& path, int from, int to, int number) {
    return path + "." + std::to_string(from) + "." + std::to_string(to) + "." +
           std::to_string(number);
}

// As in NCCL, only the first call that needs a setting looks at the variable.
void load_plugin() {
    static std::once_flag once;
    std::call_once(once, [] {
        const char* path = std::getenv("NCCL_ENV_PLUGIN");
        note(path != nullptr && dlopen(path, RTLD_NOW) != nullptr ? "plugin on" : "plugin off");
    });
}

// As in NCCL, making a communicator waits for every rank.
template <typename T> std::vector<T> gather_now(Communicator* comm, T own) {
    std::vector<T> all(comm->size);
    for (int peer = 0; peer < comm->size; peer++) sender(comm, &own, sizeof own, peer)();
    for (int peer = 0; peer < comm->size; peer++) receiver(comm, &all[peer], sizeof own, peer)();
    return all;
}
} // namespace

Task sender(Communicator* comm, const void* data, size_t bytes, int peer) {
    return [=, file = message(comm->path, comm->rank, peer, comm->sent.at(peer)++)] {
        std::ofstream(file + ".part")
            .write(standin_bytes(data), static_cast<std::streamsize>(bytes));
        std::filesystem::rename(file + ".part", file);
    };
}

Task receiver(Communicator* comm, void* data, size_t bytes, int peer) {
    return [=, file = message(comm->path, peer, comm->rank, comm->received.at(peer)++)] {
        while (!std::filesystem::exists(file)) {
            if (comm->is_aborted) return;
            std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
        if (std::filesystem::file_size(file) != bytes) comm->error = INVALID_USAGE;
        std::ifstream(file).read(standin_bytes(data), static_cast<std::streamsize>(bytes));
        std::filesystem::remove(file);
    };
}

extern "C" {
Result ncclGetUniqueId(UniqueId* id) {
    static std::atomic<int> count;
    load_plugin();
    *id = {};
    ("nccl-" + std::to_string(getpid()) + "-" + std::to_string(count++))
        .copy(id->name.data(), id->name.size() - 1);
    return DONE;
}

Result ncclCommInitRankConfig(Communicator** comm, int size, UniqueId id, int rank) {
    load_plugin();
    const char* directory = std::getenv("TEST_DIRECTORY");
    if (directory == nullptr) return INVALID_USAGE;
    *comm =
        new Communicator{std::string(directory) + "/" + id.name.data(), size, rank, make_context()};
    note("nccl init " + std::to_string(size));
    gather_now(*comm, rank);
    return DONE;
}

Result ncclCommSplit(Communicator* parent, int color, int key, Communicator** comm) {
    note("nccl split " + std::to_string(parent->size));
    UniqueId id{};
    ncclGetUniqueId(&id);
    const auto ids = gather_now(parent, id);
    const std::array own{color, key, parent->rank};
    auto members = gather_now(parent, own);
    *comm = nullptr;
    if (color < 0) return DONE;
    std::sort(members.begin(), members.end());
    const auto [first, end] = std::equal_range(members.begin(), members.end(), own,
                                               [](auto a, auto b) { return a[0] < b[0]; });
    return ncclCommInitRankConfig(comm, static_cast<int>(end - first), ids[(*first)[2]],
                                  static_cast<int>(std::find(first, end, own) - first));
}

// A communicator is never freed, since tasks of an aborted one may still be in a stream.
Result ncclCommFinalize(Communicator* comm) { return wait_for(comm->last_call), DONE; }
Result ncclCommDestroy(Communicator* comm) {
    return note("nccl destroy 0"), ncclCommFinalize(comm);
}
Result ncclCommAbort(Communicator* comm) {
    return note("nccl abort 0"), comm->is_aborted = true, DONE;
}
Result ncclCommGetAsyncError(Communicator* comm, Result* error) {
    return *error = comm->error, DONE;
}
Result ncclCommCount(Communicator* comm, int* size) { return *size = comm->size, DONE; }
Result ncclCommUserRank(Communicator* comm, int* rank) { return *rank = comm->rank, DONE; }
Result ncclCommRegister(Communicator*, void* data, size_t, void** handle) {
    return *handle = data, DONE;
}
Result ncclCommDeregister() { return DONE; }
}
