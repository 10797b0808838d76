// Calls ncclNet as NCCL does: net PLUGIN VERSION DIRECTORY RANK RANKS SCENARIO [NUMBER]
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <ctime>
#include <deque>
#include <map>

#include "net.h"

using namespace nccl;
using namespace std::chrono_literals;
using std::this_thread::sleep_for;

namespace {

constexpr size_t MIB = 1 << 20;
constexpr char UNTOUCHED = '-';
constexpr int TRAFFIC_CLASS = 0x28;

struct Rank {
    const Network& net;
    Bootstrap& bootstrap;
    size_t number;
};

// The sizes lie on both sides of each size at which the plugin may change its ways.
size_t size_of(size_t message) {
    constexpr size_t SIZES[] = {0,   1,       4,      128,     129,    4097, 65536,  131071, 131072,
                                MIB, 3 * MIB, 262143, MIB + 1, 262145, 0,    700001, 64};
    return SIZES[message % std::size(SIZES)];
}

// Every message is another part of the same noise.
char* bytes_of(size_t message) {
    static std::string noise = [] {
        std::string bytes(4 * MIB, 0);
        uint64_t state = 1;
        for (char& byte : bytes) byte = char((state = state * 6364136223846793005 + 1) >> 56);
        return bytes;
    }();
    return &noise[message * 4099 % MIB];
}

// Sends numbered messages on one channel, and checks those that arrive.
class Flow {
public:
    Flow(const Network& net, Channel channel, size_t first, size_t depth)
        : net_(net), channel_(channel), sent_(first), posted_(first), depth_(depth) {}

    // Returns whether all messages before `end` have gone and come.
    bool advance(size_t end) {
        for (; sent_ < end && sends_.size() < depth_; sent_++) {
            sends_.push_back(net_.try_send(channel_.sender, bytes_of(sent_), size_of(sent_)));
            require(sends_.back() != nullptr, "room for a send");
        }
        for (; posted_ < end && receives_.size() < depth_; posted_++) {
            auto& it = receives_.emplace_back();
            it.bytes.assign(size_of(posted_) + posted_ % 3 * 70000, UNTOUCHED);
            it.request = net_.try_receive(channel_.receiver, it.bytes.data(), it.bytes.size());
            require(it.request != nullptr, "room for a receive");
        }
        int size = -1;
        if (!sends_.empty() && net_.is_done(sends_.front(), &size)) {
            require(size_t(size) == size_of(sent_ - sends_.size()), "the size that was sent");
            sends_.pop_front();
        }
        if (!receives_.empty() && net_.is_done(receives_.front().request, &size)) {
            const size_t message = posted_ - receives_.size();
            const std::string& bytes = receives_.front().bytes;
            require(size_t(size) == size_of(message), "the size that arrived");
            require(std::memcmp(bytes.data(), bytes_of(message), size) == 0, "the bytes sent");
            require(bytes.find_first_not_of(UNTOUCHED, size) == std::string::npos, "no more bytes");
            receives_.pop_front();
        }
        return sent_ == end && posted_ == end && sends_.empty() && receives_.empty();
    }

private:
    struct Receive {
        std::string bytes;
        void* request = nullptr;
    };

    const Network& net_;
    Channel channel_;
    size_t sent_, posted_, depth_;
    std::deque<void*> sends_;
    std::deque<Receive> receives_;
};

void flow(const Network& net, const std::vector<Channel>& channels, size_t messages, size_t depth) {
    std::deque<Flow> flows;
    for (const Channel& channel : channels) flows.emplace_back(net, channel, flows.size(), depth);
    for (size_t done = 0; done < flows.size(); std::this_thread::yield()) {
        done = 0;
        for (size_t i = 0; i < flows.size(); i++) done += flows[i].advance(i + messages) ? 1 : 0;
    }
}

// Opens NUMBER channels, uses them, and says what they took. All of that must be given back.
void exchange(const Rank& rank) {
    const long descriptors_before = descriptors();
    const auto channels = open_ring(rank.net, rank.bootstrap, rank.number);
    flow(rank.net, channels, std::max<size_t>(72 / rank.number, 1), MAX_REQUESTS);
    say("descriptors " + std::to_string(descriptors() - descriptors_before));
    say("threads " + std::to_string(threads() - 1));
    close_ring(rank.net, channels);
    require(descriptors() == descriptors_before, "no descriptor to be left");
    // The kernel lists a thread for a moment after it has been joined.
    while (threads() > 1) sleep_for(1ms);
}

// Rank 0 sends NUMBER MiB when the test lets it, and both wait without using a CPU.
void transfer(const Rank& rank) {
    const auto channels = open_ring(rank.net, rank.bootstrap, 1);
    std::string bytes(rank.number * MIB, rank.bootstrap.rank() == 0 ? 's' : UNTOUCHED);
    rank.bootstrap.barrier();
    say("connected");
    (void)raise(SIGSTOP);
    void* request = rank.bootstrap.rank() == 0
                        ? rank.net.try_send(channels[0].sender, bytes.data(), bytes.size())
                        : rank.net.try_receive(channels[0].receiver, bytes.data(), bytes.size());
    while (!rank.net.is_done(request)) sleep_for(1ms);
    require(bytes.find_first_not_of('s') == std::string::npos, "the bytes sent");
    close_ring(rank.net, channels);
}

// The scenarios from here on have one rank, whose ring leads to itself.

void full(const Rank& rank) {
    const auto& net = rank.net;
    const Channel channel = open_ring(net, rank.bootstrap, 1)[0];
    std::string in(MAX_REQUESTS, UNTOUCHED);
    std::vector<void*> requests;
    for (size_t i = 0; i < MAX_REQUESTS; i++) {
        requests.push_back(net.try_send(channel.sender, bytes_of(0) + i, 1));
        requests.push_back(net.try_receive(channel.receiver, &in[i], 1));
    }
    require(net.try_send(channel.sender, nullptr, 0) == nullptr, "no room for a send");
    require(net.try_receive(channel.receiver, nullptr, 0) == nullptr, "no room for a receive");
    std::for_each(requests.rbegin(), requests.rend(), [&](void* it) { net.wait(it); });
    require(in == std::string(bytes_of(0), MAX_REQUESTS), "the bytes in order");
    net.wait(net.try_send(channel.sender, nullptr, 0));
    net.wait(net.try_receive(channel.receiver, nullptr, 0));
}

// Threads must sleep while a send finds no room, and while a receive finds no data.
void idle(const Rank& rank) {
    const auto& net = rank.net;
    const auto channels = open_ring(net, rank.bootstrap, 2);
    std::string bytes(64 * MIB, 's');
    net.try_send(channels[0].sender, bytes.data(), bytes.size());
    net.wait(net.try_send(channels[1].sender, bytes_of(0), MIB / 4));
    net.wait(net.try_receive(channels[1].receiver, bytes_of(0), MIB));
    net.try_receive(channels[1].receiver, bytes_of(0), MIB);
    for (std::clock_t before = -CLOCKS_PER_SEC; std::clock() - before > CLOCKS_PER_SEC / 1000;) {
        before = std::clock();
        sleep_for(100ms);
    }
    close_ring(net, channels);
}

// Helpers finish a message with no further call, once the receiver has its size.
void unattended(const Rank& rank) {
    const auto& net = rank.net;
    const auto channels = open_ring(net, rank.bootstrap, 1);
    std::string out(64 * MIB, 's'), in(out.size(), UNTOUCHED);
    net.try_send(channels[0].sender, out.data(), out.size());
    void* request = net.try_receive(channels[0].receiver, in.data(), in.size());
    while (in[0] == UNTOUCHED && !net.is_done(request)) sleep_for(1ms);
    while (in != out) sleep_for(1ms);
    close_ring(net, channels);
}

// The sender closes with its messages still in the kernel, and a further receive is waiting.
void early_close(const Rank& rank) {
    const auto& net = rank.net;
    const Channel channel = open_ring(net, rank.bootstrap, 1)[0];
    net.wait(net.try_send(channel.sender, bytes_of(0), MIB / 4));
    check(net.close_send(channel.sender), "closeSend");
    std::string in(MIB / 4, UNTOUCHED);
    void* first = net.try_receive(channel.receiver, in.data(), in.size());
    void* second = net.try_receive(channel.receiver, nullptr, 0);
    net.wait(first);
    say(in == std::string(bytes_of(0), in.size()) ? "the message is whole" : "bytes are missing");
    net.wait(second);
}

void too_large(const Rank& rank) {
    const Channel channel = open_ring(rank.net, rank.bootstrap, 1)[0];
    std::string in(rank.number, UNTOUCHED);
    rank.net.try_send(channel.sender, bytes_of(0), rank.number + 1);
    rank.net.wait(rank.net.try_receive(channel.receiver, in.data(), in.size()));
}

// NUMBER is 0 to abort the sender, and 1 for the receiver. Its memory then gets another use.
void abort_midway(const Rank& rank) {
    const auto& net = rank.net;
    const auto channels = open_ring(net, rank.bootstrap, 1);
    void* comms[] = {channels[0].sender, channels[0].receiver};
    std::string bytes[] = {std::string(64 * MIB, 's'), std::string(64 * MIB, UNTOUCHED)};
    std::string& freed = bytes[rank.number];
    void* region = nullptr;
    require(net.reg_mr(comms[0], freed.data(), 1, cuda_memory, &region) != success, "no CUDA");
    check(net.reg_mr(comms[rank.number], freed.data(), freed.size(), host_memory, &region),
          "regMr");
    require(region != nullptr, "a region, without which NCCL skips deregMr");
    void* requests[] = {net.try_send(comms[0], bytes[0].data(), bytes[0].size()),
                        net.try_receive(comms[1], bytes[1].data(), bytes[1].size())};
    while (bytes[1][0] == UNTOUCHED) require(!net.is_done(requests[1]), "a long transfer");
    check(net.dereg_mr(comms[rank.number], region), "deregMr");
    const std::string at_abort = bytes[1];
    if (rank.number == 0) std::fill(freed.rbegin(), freed.rend(), 'x');
    for (int i = 0; i < 100; i++, sleep_for(1ms))
        require(!net.is_done(requests[1 - rank.number]), "the other end to be left waiting");
    require(rank.number == 0 ? bytes[1].find('x') == std::string::npos : bytes[1] == at_abort,
            "the memory to be left alone");
    close_ring(net, channels);
}

// Connects as NCCL's own transports do, whose handles start with a socket's address.
int dial(const Handle& handle) {
    sockaddr_in6 address{};
    std::memcpy(&address, handle.data(), sizeof address);
    const int stream = socket(address.sin6_family, SOCK_STREAM, 0);
    require(connect(stream, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0, "a dial");
    return stream;
}

void put(int stream, const char* bytes, size_t size) {
    require(write(stream, bytes, size) == ssize_t(size), "a write");
}

// A health check, a client of another protocol, and many that say nothing, come before the peer.
void strays(const Rank& rank) {
    Handle handle;
    Channel channel;
    void* listener = rank.net.listen(handle);
    close(dial(handle));
    put(dial(handle), bytes_of(0), 100);
    put(dial(handle), bytes_of(0), 3);
    for (int i = 0; i < 200; i++) dial(handle);
    while (channel.sender == nullptr) rank.net.try_connect(handle, channel.sender);
    while (channel.receiver == nullptr) rank.net.try_accept(listener, channel.receiver);
    flow(rank.net, {channel}, 17, 8);
}

void foreign_peer(const Rank& rank) {
    Handle handle;
    void *listener = rank.net.listen(handle), *receiver = nullptr;
    // NCCL's handles have a magic number after the address, and its connections start with that.
    put(dial(handle), &handle[32], 8);
    while (receiver == nullptr) rank.net.try_accept(listener, receiver);
}

void foreign_handle(const Rank& rank) {
    Handle handle;
    void* sender = nullptr;
    rank.net.listen(handle);
    std::fill(handle.begin() + 40, handle.end(), 0);
    rank.net.try_connect(handle, sender);
}

// The listener has gone. It is tried NUMBER times, or until the plugin gives up.
void refused(const Rank& rank) {
    Handle handle;
    void* sender = nullptr;
    check(rank.net.close_listen(rank.net.listen(handle)), "closeListen");
    for (size_t i = 0; i < rank.number; i++, sleep_for(1ms)) rank.net.try_connect(handle, sender);
    require(sender == nullptr, "no comm");
}

} // namespace

int main(int count, char** values) {
    const std::vector<std::string> arguments(values, values + count);
    require(count >= 7, "the arguments that the first line of net.cc names");
    const std::map<std::string, void (*)(const Rank&)> scenarios = {
        {"devices", [](const Rank&) {}},
        {"exchange", exchange},
        {"transfer", transfer},
        {"full", full},
        {"idle", idle},
        {"unattended", unattended},
        {"early-close", early_close},
        {"too-large", too_large},
        {"abort", abort_midway},
        {"strays", strays},
        {"foreign-peer", foreign_peer},
        {"foreign-handle", foreign_handle},
        {"refused", refused},
    };
    const Plugin plugin(arguments[1]);
    Bootstrap bootstrap(arguments[3], std::stoi(arguments[4]), std::stoi(arguments[5]));
    const long before = descriptors();
    {
        const Network net(plugin, std::stoi(arguments[2]), {TRAFFIC_CLASS});
        scenarios.at(arguments[6])({net, bootstrap, count > 7 ? std::stoul(arguments[7]) : 0});
    }
    say("left open " + std::to_string(descriptors() - before));
}
