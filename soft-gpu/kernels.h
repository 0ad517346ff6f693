#pragma once
#include <cstddef>
#include <map>
#include <string>

struct Kernel {
    void (*run)(const void* parameter);
    size_t parameter_bytes;
    unsigned threads_max;
};

// By name.
std::map<std::string, Kernel>& kernels();

void launch(const Kernel& kernel, const void* parameter, unsigned x, unsigned y, unsigned z, unsigned threads);

// Ends the running kernel with a sticky error.
[[noreturn]] void raise_fault(int error);
