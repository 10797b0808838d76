// NCCL's calls, in the order of their streams.
#include <algorithm>
#include <array>
#include <memory>

#include "communicator.h"

namespace {
enum Operator { SUM, PRODUCT, MAX, MIN, AVERAGE };

struct Type {
    size_t size;
    int in_pytorch;
};

// NCCL's number for a type is its place here.
constexpr std::array<Type, 10> TYPES{
    {{1, 1}, {1, 0}, {4, 3}, {4, 28}, {8, 4}, {8, 29}, {2, 5}, {4, 6}, {8, 7}, {2, 15}}};
constexpr int DOUBLE = 7;

struct Call {
    Communicator *comm;
    Stream *stream;
    std::vector<Task> sends{}, receives{};
};

thread_local int group_depth = 0;
thread_local std::vector<Call> group;

// All sends of a group go first, so that two ranks that begin with a receive do not deadlock.
Result launch_group() {
    if (group_depth > 0)
        return DONE;
    for (const auto part : {&Call::sends, &Call::receives})
        for (const Call &call : group)
            call.comm->last_call =
                enqueue(call.stream, [before = call.comm->last_call, tasks = call.*part] {
                    wait_for(before);
                    for (const Task &task : tasks)
                        task();
                });
    group.clear();
    return DONE;
}

Call &begin(const std::string &name, size_t bytes, Communicator *comm, Stream *stream) {
    note("nccl " + name + " " + std::to_string(bytes));
    return group.emplace_back(
        Call{comm, stream != nullptr ? stream : default_stream(comm->device)});
}

double combine(Operator op, double a, double b) {
    return op == PRODUCT ? a * b : op == MAX ? std::max(a, b) : op == MIN ? std::min(a, b) : a + b;
}

// Each rank is sent the part of the input that starts at `step` times its number.
Result reduce(Call &call, const char *in, size_t step, void *out, int64_t count, Type type,
              Operator op) {
    const size_t bytes = count * type.size;
    const int size = call.comm->size;
    const auto parts = std::make_shared<std::vector<char>>(size * bytes);
    for (int peer = 0; peer < size; peer++) {
        call.sends.push_back(sender(call.comm, in + peer * step, bytes, peer));
        call.receives.push_back(receiver(call.comm, parts->data() + peer * bytes, bytes, peer));
    }
    call.receives.emplace_back([=] {
        std::vector<double> values(size * count);
        convert(values.data(), DOUBLE, parts->data(), type.in_pytorch, size * count);
        for (int64_t i = 0; i < count; i++) {
            for (int peer = 1; peer < size; peer++)
                values[i] = combine(op, values[i], values[peer * count + i]);
            values[i] /= op == AVERAGE ? size : 1;
        }
        convert(standin_bytes(out), type.in_pytorch, values.data(), DOUBLE, count);
    });
    return launch_group();
}

Result exchange(Call &call, const char *in, size_t step, char *out, size_t bytes) {
    for (int peer = 0; peer < call.comm->size; peer++) {
        call.sends.push_back(sender(call.comm, in + peer * step, bytes, peer));
        call.receives.push_back(receiver(call.comm, out + peer * bytes, bytes, peer));
    }
    return launch_group();
}
}  // namespace

extern "C" {
Result ncclGroupStart() { return group_depth++, DONE; }
Result ncclGroupEnd() { return group_depth--, launch_group(); }

Result ncclAllReduce(char *in, void *out, int64_t count, int type, Operator op, Communicator *comm,
                     Stream *stream) {
    const size_t bytes = count * TYPES.at(type).size;
    return reduce(begin("allreduce", bytes, comm, stream), in, 0, out, count, TYPES.at(type), op);
}

Result ncclReduceScatter(char *in, void *out, int64_t count, int type, Operator op,
                         Communicator *comm, Stream *stream) {
    const size_t bytes = count * TYPES.at(type).size;
    return reduce(begin("reduce_scatter", bytes, comm, stream), in, bytes, out, count,
                  TYPES.at(type), op);
}

Result ncclAllGather(char *in, char *out, size_t count, int type, Communicator *comm,
                     Stream *stream) {
    const size_t bytes = count * TYPES.at(type).size;
    return exchange(begin("allgather", bytes, comm, stream), in, 0, out, bytes);
}

Result ncclAlltoAll(char *in, char *out, size_t count, int type, Communicator *comm,
                    Stream *stream) {
    const size_t bytes = count * TYPES.at(type).size;
    return exchange(begin("alltoall", bytes, comm, stream), in, bytes, out, bytes);
}

Result ncclBroadcast(void *in, void *out, size_t count, int type, int root, Communicator *comm,
                     Stream *stream) {
    const size_t bytes = count * TYPES.at(type).size;
    Call &call = begin("broadcast", bytes, comm, stream);
    for (int peer = 0; comm->rank == root && peer < comm->size; peer++)
        call.sends.push_back(sender(comm, in, bytes, peer));
    call.receives.push_back(receiver(comm, out, bytes, root));
    return launch_group();
}

Result ncclBcast(void *data, size_t count, int type, int root, Communicator *comm, Stream *stream) {
    return ncclBroadcast(data, data, count, type, root, comm, stream);
}

Result ncclSend(void *in, size_t count, int type, int peer, Communicator *comm, Stream *stream) {
    const size_t bytes = count * TYPES.at(type).size;
    begin("send", bytes, comm, stream).sends.push_back(sender(comm, in, bytes, peer));
    return launch_group();
}

Result ncclRecv(void *out, size_t count, int type, int peer, Communicator *comm, Stream *stream) {
    const size_t bytes = count * TYPES.at(type).size;
    begin("recv", bytes, comm, stream).receives.push_back(receiver(comm, out, bytes, peer));
    return launch_group();
}
}
