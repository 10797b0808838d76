#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

namespace switchml {

// Ends the process. Destructors are skipped, since the program's other threads are still running.
[[noreturn]] inline void Fatal(const std::string& problem) {
    std::fflush(stdout);
    std::fprintf(stderr, "switchml: %s\n", problem.c_str());
    std::_Exit(EXIT_FAILURE);
}

}  // namespace switchml
