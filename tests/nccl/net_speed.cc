// Times ncclNet in turns with plain sockets: net_speed PLUGIN DIRECTORY RANK PEER_IP TURNS
// Each of two ranks sends to the other, as in a ring, and prints a line for each pair of turns.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <deque>

#include "net.h"

using namespace nccl;

namespace {

using Clock = std::chrono::steady_clock;

// NCCL's defaults.
constexpr size_t CHANNELS = 2, BUFFER_BYTES = 4 << 20;
constexpr size_t TURN_BYTES = 512 << 20, ROUND_TRIPS = 5000, SMALL_BYTES = 64;
constexpr uint16_t PORT = 7000;

double seconds_since(Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
}

// It starts on a page, as NCCL's do. Some CPUs copy three times slower to an address from malloc.
class Buffer {
public:
    explicit Buffer(size_t size) : pages_(size / sizeof(Page)) {}
    size_t size() const { return pages_.size() * sizeof(Page); }
    char& operator[](size_t at) { return pages_[at / sizeof(Page)].bytes[at % sizeof(Page)]; }

private:
    struct alignas(4096) Page {
        char bytes[4096];
    };
    std::vector<Page> pages_;
};

// One direction of a channel, as NCCL's proxy thread drives it.
struct Steps {
    void* comm;
    bool sends;
    Buffer buffer{BUFFER_BYTES};
    std::deque<void*> requests{};
    size_t posted = 0;

    // Returns whether anything happened.
    bool advance(const Network& net, size_t slice) {
        if (posted < TURN_BYTES / CHANNELS && requests.size() < BUFFER_BYTES / slice) {
            char* data = &buffer[posted % BUFFER_BYTES];
            requests.push_back(sends ? net.try_send(comm, data, slice)
                                     : net.try_receive(comm, data, slice));
            posted += slice;
            return true;
        }
        if (requests.empty() || !net.is_done(requests.front())) return false;
        requests.pop_front();
        return true;
    }
};

// Returns the bytes that arrived in a second.
double stream_plugin(const Network& net, std::vector<Steps>& all, size_t slice) {
    const auto start = Clock::now();
    for (Steps& steps : all) steps.posted = 0;
    for (bool is_busy = true; is_busy;) {
        bool is_idle = true;
        is_busy = false;
        for (Steps& steps : all) {
            if (steps.advance(net, slice)) is_idle = false;
            is_busy = is_busy || !is_idle || !steps.requests.empty();
        }
        if (is_idle) std::this_thread::yield();
    }
    return TURN_BYTES / seconds_since(start);
}

// One direction of a plain connection, with its share of the same amount of memory.
struct Plain {
    int socket;
    bool sends;
    Buffer buffer;
    size_t offset = 0, left = 0;

    // A sender takes the turn's next slice when it has finished one.
    bool has_work(std::atomic<long>& unsent, size_t slice) {
        if (sends && left == 0 && unsent > 0 && unsent.fetch_sub(long(slice)) > 0) left = slice;
        return left > 0;
    }

    size_t advance(size_t slice) {
        const size_t size = std::min(sends ? left : slice, buffer.size() - offset);
        const ssize_t moved = sends ? send(socket, &buffer[offset], size, MSG_DONTWAIT)
                                    : recv(socket, &buffer[offset], size, MSG_DONTWAIT);
        if (moved <= 0) return 0;
        offset = (offset + moved) % buffer.size();
        if (sends) left -= moved;
        return moved;
    }
};

// The first half of them send.
std::vector<Plain> open_plain(Bootstrap& bootstrap, const std::string& peer, size_t each_way) {
    sockaddr_in address{AF_INET, htons(PORT), {}, {}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    const int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    require(bind(listener, generic, sizeof address) == 0 && listen(listener, 256) == 0, "a port");
    bootstrap.barrier();
    inet_pton(AF_INET, peer.c_str(), &address.sin_addr);
    std::vector<Plain> all;
    for (size_t i = 0; i < 2 * each_way; i++) {
        const bool sends = i < each_way;
        const int it = sends ? socket(AF_INET, SOCK_STREAM, 0) : accept(listener, nullptr, nullptr);
        require(!sends || connect(it, generic, sizeof address) == 0, "a connection");
        setsockopt(it, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        all.push_back({it, sends, Buffer(CHANNELS * BUFFER_BYTES / each_way)});
    }
    return all;
}

// The threads share the connections out, and sleep or spin while none of theirs is ready.
double stream_plain(std::vector<Plain>& all, size_t thread_count, size_t slice, int sleep_ms) {
    const auto start = Clock::now();
    std::atomic<long> unsent = TURN_BYTES, awaited = TURN_BYTES;
    const auto work = [&](size_t first) {
        std::vector<pollfd> ready;
        std::vector<Plain*> own;
        for (;;) {
            ready.clear();
            own.clear();
            for (size_t i = first; i < all.size(); i += thread_count) {
                if (all[i].sends ? !all[i].has_work(unsent, slice) : awaited == 0) continue;
                ready.push_back({all[i].socket, short(all[i].sends ? POLLOUT : POLLIN), 0});
                own.push_back(&all[i]);
            }
            if (own.empty()) return;
            if (poll(ready.data(), ready.size(), sleep_ms) == 0) std::this_thread::yield();
            for (size_t i = 0; i < own.size(); i++) {
                const size_t moved = ready[i].revents != 0 ? own[i]->advance(slice) : 0;
                if (!own[i]->sends) awaited -= long(moved);
            }
        }
    };
    std::vector<std::thread> threads;
    for (size_t first = 1; first < thread_count; first++) threads.emplace_back(work, first);
    work(0);
    for (auto& thread : threads) thread.join();
    return TURN_BYTES / seconds_since(start);
}

// Returns the round trips in a second.
template <typename Put, typename Get> double ping_pong(bool starts, Put put, Get get) {
    const auto start = Clock::now();
    for (size_t i = 0; i < 2 * ROUND_TRIPS; i++) (i % 2 == 0) == starts ? put() : get();
    return ROUND_TRIPS / seconds_since(start);
}

} // namespace

int main(int count, char** values) {
    const std::vector<std::string> arguments(values, values + count);
    require(count == 6, "the arguments that the first line of net_speed.cc names");
    const Plugin plugin(arguments[1]);
    Bootstrap bootstrap(arguments[2], std::stoi(arguments[3]), 2);
    const Network net(plugin, 12);
    const long before = descriptors();
    const auto channels = open_ring(net, bootstrap, CHANNELS);
    // The control streams, if there are others, carry next to nothing.
    const size_t streams = std::max<long>((descriptors() - before) / long(2 * CHANNELS) - 1, 1);
    auto plain = open_plain(bootstrap, arguments[4], CHANNELS * streams);
    const size_t thread_count = threads();

    // The first turns warm up.
    const auto compare = [&](const std::string& name, auto ours, auto theirs) {
        for (int turn = -1; turn < std::stoi(arguments[5]); turn++) {
            double rates[2];
            for (const int side : {turn & 1, ~turn & 1}) {
                bootstrap.barrier();
                rates[side] = side == 0 ? ours() : theirs();
            }
            if (turn >= 0)
                say(name + " " + std::to_string(rates[0]) + " " + std::to_string(rates[1]));
        }
    };

    char small[SMALL_BYTES] = {};
    const bool starts = bootstrap.rank() == 0;
    const auto put = [&] { net.wait(net.try_send(channels[0].sender, small, SMALL_BYTES)); };
    const auto get = [&] { net.wait(net.try_receive(channels[0].receiver, small, SMALL_BYTES)); };
    const auto put_plain = [&] { send(plain[0].socket, small, SMALL_BYTES, 0); };
    const auto get_plain = [&] {
        while (recv(plain[plain.size() / 2].socket, small, SMALL_BYTES, MSG_DONTWAIT) < 0)
            std::this_thread::yield();
    };
    compare(
        "small", [&] { return ping_pong(starts, put, get); },
        [&] { return ping_pong(starts, put_plain, get_plain); });

    std::vector<Steps> steps;
    for (const Channel& channel : channels)
        steps.insert(steps.end(), {{channel.sender, true}, {channel.receiver, false}});
    for (const size_t slice : {512 << 10, 1 << 20}) {
        for (const int sleep_ms : {0, 1}) {
            compare(
                std::to_string(slice >> 10) + (sleep_ms == 0 ? "k spinning" : "k sleeping"),
                [&] { return stream_plugin(net, steps, slice); },
                [&] { return stream_plain(plain, thread_count, slice, sleep_ms); });
        }
    }
    bootstrap.barrier();
    close_ring(net, channels);
}
