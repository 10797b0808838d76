// What the drivers have in common: loading the plugin, its log, and a stand-in for NCCL's
// bootstrap.
#pragma once

#include <dlfcn.h>

#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <thread>
#include <vector>

#include "abi.h"

namespace nccl {

[[noreturn]] inline void fail(const std::string& text) {
    (void)std::fprintf(stderr, "driver: %s\n", text.c_str());
    std::_Exit(1);
}

inline void require(bool condition, const std::string& what) {
    if (!condition) fail("expected " + what);
}

inline void check(Result result, const char* call) {
    if (result != success) fail(std::string(call) + " returned " + std::to_string(result));
}

// Prints a line for the test to read.
inline void say(const std::string& line) {
    (void)std::puts(line.c_str());
    (void)std::fflush(stdout);
}

// NOLINTNEXTLINE(cert-dcl50-cpp): NCCL's logger is variadic.
inline void log(int level, unsigned long /*subsystems*/, const char* /*file*/, int /*line*/,
                const char* format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    (void)std::vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    say(std::string(level == 2 ? "NCCL WARN " : "NCCL INFO ") + text);
}

class Plugin {
public:
    explicit Plugin(const std::string& path) : library_(dlopen(path.c_str(), RTLD_NOW)) {
        if (library_ == nullptr) fail(dlerror());
    }
    Plugin(const Plugin&) = delete;
    Plugin& operator=(const Plugin&) = delete;
    ~Plugin() { dlclose(library_); }

    // The name is as in "ncclNetPlugin".
    template <typename Table> const Table& table(const std::string& name, int version) const {
        const std::string symbol = name + "_v" + std::to_string(version);
        const void* table = dlsym(library_, symbol.c_str());
        require(table != nullptr, symbol);
        return *static_cast<const Table*>(table);
    }

private:
    void* library_;
};

// Ranks pass bytes to each other as files in a directory.
class Bootstrap {
public:
    Bootstrap(std::filesystem::path directory, int rank, int ranks)
        : directory_(std::move(directory)), rank_(rank), ranks_(ranks) {}

    int rank() const { return rank_; }
    int ranks() const { return ranks_; }

    std::vector<std::string> all_gather(const std::string& own) {
        const auto file = [&, round = rounds_++](int rank) {
            return directory_ / (std::to_string(round) + "-" + std::to_string(rank));
        };
        const auto unfinished = file(rank_) += ".part";
        std::ofstream(unfinished) << own;
        std::filesystem::rename(unfinished, file(rank_));
        std::vector<std::string> all;
        for (int rank = 0; rank < ranks_; rank++) {
            while (!std::filesystem::exists(file(rank)))
                std::this_thread::sleep_for(std::chrono::milliseconds(1));
            std::ifstream bytes(file(rank));
            all.emplace_back(std::istreambuf_iterator(bytes), std::istreambuf_iterator<char>());
        }
        return all;
    }

    void barrier() { all_gather(""); }

    bool has(const std::string& file) const { return std::filesystem::exists(directory_ / file); }

private:
    std::filesystem::path directory_;
    int rank_, ranks_, rounds_ = 0;
};

} // namespace nccl
