// The part of cuBLASLt that the core calls, declared here so that building needs no cuBLAS.
// tests/cpp/test_cublaslt_abi.cpp holds every line against the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace te::lt {

enum Status : int32_t { kSuccess = 0, kNotSupported = 15 };
enum DataType : int32_t { kF32 = 0, kF16 = 2, kBF16 = 14, kE4M3 = 28, kE5M2 = 29, kE2M1 = 33 };
enum ComputeType : int32_t { kCompute32F = 68 };
enum Operation : int32_t { kOpN = 0, kOpT = 1 };
enum PointerMode : int32_t { kPointersOnHost = 0, kPointersOnDevice = 1 };
enum Epilogue : int32_t { kEpilogueDefault = 1, kEpilogueBias = 4 };
enum ScaleMode : int32_t {
  kScalar = 0,
  kVec16UE4M3 = 1,
  kVec32UE8M0 = 2,
  kOuterVector = 3,
  kVec128 = 4,
  kBlock128x128 = 5
};
enum ReductionScheme : uint32_t { kNoSplit = 0, kReduceInComputeType = 2 };
enum AlgoAttribute : int32_t { kAlgoId = 0, kSplitCount = 2, kStagesId = 6 };
enum Stages : int32_t { kStages8xAuto = 32, kStages768xAuto = 38 };

enum DescAttribute : int32_t {
  kPointerMode = 2,
  kTransA = 3,
  kTransB = 4,
  kEpilogue = 7,
  kBiasPointer = 8,
  kAScalePointer = 17,
  kBScalePointer = 18,
  kFastAccum = 25,
  kBiasDataType = 26,
  kAScaleMode = 31,
  kBScaleMode = 32,
};

enum PreferenceAttribute : int32_t {
  kMaxWorkspaceBytes = 1,
  kReductionSchemeMask = 3,
  kMinAlignmentA = 5,
  kMinAlignmentB = 6,
  kMinAlignmentC = 7,
  kMinAlignmentD = 8,
};

struct Handle;
struct Desc;
struct Layout;
struct Preference;
struct Stream;

struct Algo {
  uint64_t data[8];
};

struct HeuristicResult {
  Algo algo;
  size_t workspace_size;
  Status state;
  float waves;
  int reserved[4];
};

// X(name without its cublasLt prefix, result, parameters)
#define TE_CUBLASLT_FUNCTIONS(X)                                                                   \
  X(GetVersion, size_t, ())                                                                        \
  X(GetStatusString, const char*, (Status))                                                        \
  X(Create, Status, (Handle**))                                                                    \
  X(MatmulDescCreate, Status, (Desc**, ComputeType, DataType))                                     \
  X(MatmulDescDestroy, Status, (Desc*))                                                            \
  X(MatmulDescSetAttribute, Status, (Desc*, DescAttribute, const void*, size_t))                   \
  X(MatrixLayoutCreate, Status, (Layout**, DataType, uint64_t, uint64_t, int64_t))                 \
  X(MatrixLayoutDestroy, Status, (Layout*))                                                        \
  X(MatmulPreferenceCreate, Status, (Preference**))                                                \
  X(MatmulPreferenceDestroy, Status, (Preference*))                                                \
  X(MatmulPreferenceSetAttribute, Status, (Preference*, PreferenceAttribute, const void*, size_t)) \
  X(MatmulAlgoGetHeuristic, Status,                                                                \
    (Handle*, Desc*, Layout*, Layout*, Layout*, Layout*, Preference*, int, HeuristicResult*,       \
     int*))                                                                                        \
  X(MatmulAlgoCheck, Status,                                                                       \
    (Handle*, Desc*, Layout*, Layout*, Layout*, Layout*, const Algo*, HeuristicResult*))           \
  X(MatmulAlgoConfigGetAttribute, Status, (const Algo*, AlgoAttribute, void*, size_t, size_t*))    \
  X(Matmul, Status,                                                                                \
    (Handle*, Desc*, const void*, const void*, Layout*, const void*, Layout*, const void*,         \
     const void*, Layout*, void*, Layout*, const Algo*, void*, size_t, Stream*))

struct Api {
#define TE_DECLARE(name, result, parameters) result(*name) parameters;
  TE_CUBLASLT_FUNCTIONS(TE_DECLARE)
#undef TE_DECLARE
};

// Fails, naming the symbol, if the open library lacks one.
Api bind(void* library);

// Fails with the library's own words unless the status is success.
void check(const Api& api, Status status, const char* what);

}  // namespace te::lt
