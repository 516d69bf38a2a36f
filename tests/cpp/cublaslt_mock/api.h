// A CPU mock of cuBLASLt: the entry points of the real library, taking host memory.
//
// It is written from NVIDIA's documentation and shares no code with the library under test, so a
// misreading on either side shows as a refusal or as wrong numbers. It has not been compared with
// cuBLASLt on a GPU. What it does not model it refuses, and the refusal says so.
//
// Types and values have the ABI of cublasLt.h. Do not include both in one translation unit.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lt_mock {

enum Status : int32_t { kSuccess = 0, kNotInitialized = 1, kInvalidValue = 7, kNotSupported = 15 };
enum DataType : int32_t { kFp32 = 0, kFp16 = 2, kBf16 = 14, kE4M3 = 28, kE5M2 = 29, kE2M1 = 33 };
enum ComputeType : int32_t { kCompute32F = 68 };
enum Operation : int32_t { kOpN = 0, kOpT = 1 };
enum PointerMode : int32_t { kHostPointers = 0, kDevicePointers = 1 };
enum Epilogue : int32_t { kEpilogueDefault = 1, kEpilogueBias = 4 };
enum ScaleMode : int32_t {
  kScalar = 0,
  kVec16Ue4m3 = 1,
  kVec32Ue8m0 = 2,
  kOuterVec = 3,
  kVec128 = 4,
  kBlk128x128 = 5
};

enum DescAttribute : int32_t {
  kDescComputeType = 0,
  kDescScaleType = 1,
  kDescPointerMode = 2,
  kDescTransA = 3,
  kDescTransB = 4,
  kDescEpilogue = 7,
  kDescBiasPointer = 8,
  kDescAScalePointer = 17,
  kDescBScalePointer = 18,
  kDescCScalePointer = 19,
  kDescDScalePointer = 20,
  kDescAmaxDPointer = 21,
  kDescFastAccum = 25,
  kDescBiasDataType = 26,
  kDescAScaleMode = 31,
  kDescBScaleMode = 32,
  kDescCScaleMode = 33,
  kDescDScaleMode = 34,
  kDescDOutScalePointer = 36,
  kDescDOutScaleMode = 37,
};

enum PreferenceAttribute : int32_t {
  kPrefMaxWorkspaceBytes = 1,
  kPrefReductionSchemeMask = 3,
  kPrefMinAlignmentA = 5,
  kPrefMinAlignmentB = 6,
  kPrefMinAlignmentC = 7,
  kPrefMinAlignmentD = 8,
};

using Handle = struct OpaqueHandle*;
using DescHandle = struct OpaqueDesc*;
using LayoutHandle = struct OpaqueLayout*;
using PreferenceHandle = struct OpaquePreference*;

struct Algo {
  uint64_t data[8];
};

struct HeuristicResult {
  Algo algo;
  size_t workspace_size;
  Status state;
  float waves_count;
  int reserved[4];
};
static_assert(sizeof(HeuristicResult) == 96);

extern "C" {

Status cublasLtCreate(Handle* handle);
Status cublasLtDestroy(Handle handle);
size_t cublasLtGetVersion(void);
const char* cublasLtGetStatusString(Status status);

Status cublasLtMatmulDescCreate(DescHandle* desc, ComputeType compute_type, DataType scale_type);
Status cublasLtMatmulDescDestroy(DescHandle desc);
Status cublasLtMatmulDescSetAttribute(DescHandle desc, DescAttribute attribute, const void* buffer,
                                      size_t size);
Status cublasLtMatmulDescGetAttribute(DescHandle desc, DescAttribute attribute, void* buffer,
                                      size_t size, size_t* size_written);

Status cublasLtMatrixLayoutCreate(LayoutHandle* layout, DataType type, uint64_t rows, uint64_t cols,
                                  int64_t ld);
Status cublasLtMatrixLayoutDestroy(LayoutHandle layout);

Status cublasLtMatmulPreferenceCreate(PreferenceHandle* preference);
Status cublasLtMatmulPreferenceDestroy(PreferenceHandle preference);
Status cublasLtMatmulPreferenceSetAttribute(PreferenceHandle preference,
                                            PreferenceAttribute attribute, const void* buffer,
                                            size_t size);

// Offers algorithm 66, then algorithm 21. Each relies on all the workspace and alignment that the
// preference offers, as a real one may.
// An algo serves another problem than its own only after this has accepted the pair.
Status cublasLtMatmulAlgoCheck(Handle handle, DescHandle desc, LayoutHandle a_layout,
                               LayoutHandle b_layout, LayoutHandle c_layout, LayoutHandle d_layout,
                               const Algo* algo, HeuristicResult* result);
Status cublasLtMatmulAlgoGetHeuristic(Handle handle, DescHandle desc, LayoutHandle a_layout,
                                      LayoutHandle b_layout, LayoutHandle c_layout,
                                      LayoutHandle d_layout, PreferenceHandle preference,
                                      int requested_count, HeuristicResult results[],
                                      int* returned_count);

// Knows ALGO_CONFIG_ID (0), ALGO_CONFIG_SPLITK_NUM (2) and ALGO_CONFIG_STAGES_ID (6).
Status cublasLtMatmulAlgoConfigGetAttribute(const Algo* algo, int32_t attribute, void* buffer,
                                            size_t size, size_t* written);

// Finishes before it returns; the stream is ignored.
Status cublasLtMatmul(Handle handle, DescHandle desc, const void* alpha, const void* a,
                      LayoutHandle a_layout, const void* b, LayoutHandle b_layout, const void* beta,
                      const void* c, LayoutHandle c_layout, void* d, LayoutHandle d_layout,
                      const Algo* algo, void* workspace, size_t workspace_size, void* stream);

// Chooses the GPU (80, 89, 90, 100, 120 or 121) and the cuBLAS version (13.1.0 is 130100), and
// clears counters, options and the last refusal. Handles, descriptors and algos stay valid, since
// callers cache them. Before the first reset the mock is SM120 with 13.1.0.
void mock_reset(int compute_capability, size_t version);

// The heuristic finds no kernel with a bias epilogue.
void mock_refuse_bias(int refuse);
// The heuristic offers algorithm 66 `variants` times, with this split of K and these stages.
void mock_shape_algorithm_66(int variants, int splits, int stages_id);
// No algorithm but 66 has 8- or 4-bit kernels.
void mock_only_66_is_narrow(int on);
// The heuristic finds no 8- or 4-bit kernel.
void mock_refuse_narrow(int refuse);
// cublasLtMatmulAlgoCheck accepts nothing.
void mock_refuse_checks(int refuse);
// The heuristic finds no kernel at all.
void mock_refuse_all(int refuse);
// The heuristic reports "no kernel" as success with a count of 0 instead of kNotSupported.
void mock_refuse_with_zero_count(int on);

// The reason for the latest refusal, or "" if there was none. Later successes keep it, so it
// outlives the caller's clean-up. The text is valid until this thread asks again.
const char* mock_last_refusal(void);

// Heuristic queries, refused ones included.
int64_t mock_heuristic_calls(void);
// GEMMs computed with this type and scale mode of A; -1 matches any.
int64_t mock_matmul_calls(int a_data_type, int a_scale_mode);
// GEMMs computed by algorithm 66, which has most of the real library's published faults.
int64_t mock_algorithm_66_calls(void);
// GEMMs computed with FAST_ACCUM set.
int64_t mock_fast_accum_calls(void);

}  // extern "C"

}  // namespace lt_mock
