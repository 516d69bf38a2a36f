// Every difference between operating systems and compilers.
#pragma once

#include <string>
#include <vector>

#ifdef __CUDACC__
#define TE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TE_HOST_DEVICE inline
#endif

// TE_EACH_LANE marks a loop with independent steps. A GPU thread unrolls it to keep its array in
// registers; GCC vectorizes it only if it does not unroll it first.
#if defined(__CUDA_ARCH__)
#define TE_UNROLL _Pragma("unroll")
#define TE_EACH_LANE _Pragma("unroll")
#elif defined(__GNUC__)
#define TE_UNROLL
#define TE_EACH_LANE _Pragma("GCC unroll 1")
#else
#define TE_UNROLL
#define TE_EACH_LANE
#endif

// Builds a host loop twice and picks by CPU at load time, so that one binary serves every x86-64.
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
#define TE_VECTORIZED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define TE_VECTORIZED
#endif

namespace te {

// Both return null on failure. A library stays loaded for the life of the process.
void* open_library(const std::string& name);
void* find_loaded_library(const std::string& name);
void* find_symbol(void* library, const char* name);

// Newest first.
std::vector<std::string> cublaslt_file_names();

}  // namespace te
