// Our cuBLASLt declarations against the real header, and our descriptors against the real library.
// Neither needs a GPU.
#include <cublasLt.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <type_traits>

#include "gemm/matmul.h"
#include "runtime/platform.h"

namespace te {
namespace {

#define SAME(ours, theirs) static_assert(int64_t{lt::ours} == int64_t{theirs})
SAME(kSuccess, CUBLAS_STATUS_SUCCESS);
SAME(kNotSupported, CUBLAS_STATUS_NOT_SUPPORTED);
SAME(kF32, CUDA_R_32F);
SAME(kF16, CUDA_R_16F);
SAME(kBF16, CUDA_R_16BF);
SAME(kE4M3, CUDA_R_8F_E4M3);
SAME(kE5M2, CUDA_R_8F_E5M2);
SAME(kE2M1, CUDA_R_4F_E2M1);
SAME(kCompute32F, CUBLAS_COMPUTE_32F);
SAME(kOpN, CUBLAS_OP_N);
SAME(kOpT, CUBLAS_OP_T);
SAME(kPointersOnHost, CUBLASLT_POINTER_MODE_HOST);
SAME(kPointersOnDevice, CUBLASLT_POINTER_MODE_DEVICE);
SAME(kEpilogueDefault, CUBLASLT_EPILOGUE_DEFAULT);
SAME(kEpilogueBias, CUBLASLT_EPILOGUE_BIAS);
SAME(kScalar, CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F);
SAME(kVec16UE4M3, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
SAME(kVec32UE8M0, CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);
#if CUBLAS_VERSION >= 120900
SAME(kOuterVector, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
SAME(kVec128, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
SAME(kBlock128x128, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
#endif
SAME(kReduceInComputeType, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
SAME(kNoSplit, CUBLASLT_REDUCTION_SCHEME_NONE);
SAME(kAlgoId, CUBLASLT_ALGO_CONFIG_ID);
SAME(kSplitCount, CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
SAME(kStagesId, CUBLASLT_ALGO_CONFIG_STAGES_ID);
SAME(kStages8xAuto, CUBLASLT_MATMUL_STAGES_8xAUTO);
#if CUBLAS_VERSION >= 130100
SAME(kStages768xAuto, CUBLASLT_MATMUL_STAGES_768xAUTO);
#endif
SAME(kPointerMode, CUBLASLT_MATMUL_DESC_POINTER_MODE);
SAME(kTransA, CUBLASLT_MATMUL_DESC_TRANSA);
SAME(kTransB, CUBLASLT_MATMUL_DESC_TRANSB);
SAME(kEpilogue, CUBLASLT_MATMUL_DESC_EPILOGUE);
SAME(kBiasPointer, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
SAME(kAScalePointer, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER);
SAME(kBScalePointer, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER);
SAME(kFastAccum, CUBLASLT_MATMUL_DESC_FAST_ACCUM);
SAME(kBiasDataType, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE);
SAME(kAScaleMode, CUBLASLT_MATMUL_DESC_A_SCALE_MODE);
SAME(kBScaleMode, CUBLASLT_MATMUL_DESC_B_SCALE_MODE);
SAME(kMaxWorkspaceBytes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
SAME(kReductionSchemeMask, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK);
SAME(kMinAlignmentA, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES);
SAME(kMinAlignmentB, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES);
SAME(kMinAlignmentC, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES);
SAME(kMinAlignmentD, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);

using TheirResult = cublasLtMatmulHeuristicResult_t;
static_assert(sizeof(lt::Algo) == sizeof(cublasLtMatmulAlgo_t));
static_assert(sizeof(lt::HeuristicResult) == sizeof(TheirResult));
static_assert(offsetof(lt::HeuristicResult, algo) == offsetof(TheirResult, algo));
static_assert(offsetof(lt::HeuristicResult, state) == offsetof(TheirResult, state));

// The header's name for each of our types.
template <class T>
struct Theirs {
  using type = T;
};
template <class T>
using theirs_t = typename Theirs<T>::type;
template <class T>
struct Theirs<T*> {
  using type = theirs_t<T>*;
};
template <class T>
struct Theirs<const T> {
  using type = const theirs_t<T>;
};
template <class Result, class... Parameters>
struct Theirs<Result(Parameters...)> {
  using type = theirs_t<Result>(theirs_t<Parameters>...);
};
#define STANDS_FOR(ours, theirs)                   \
  template <>                                      \
  struct Theirs<ours> {                            \
    static_assert(sizeof(ours) == sizeof(theirs)); \
    using type = theirs;                           \
  }
STANDS_FOR(lt::Status, cublasStatus_t);
STANDS_FOR(lt::DataType, cudaDataType_t);
STANDS_FOR(lt::ComputeType, cublasComputeType_t);
STANDS_FOR(lt::DescAttribute, cublasLtMatmulDescAttributes_t);
STANDS_FOR(lt::PreferenceAttribute, cublasLtMatmulPreferenceAttributes_t);
STANDS_FOR(lt::AlgoAttribute, cublasLtMatmulAlgoConfigAttributes_t);
STANDS_FOR(lt::Handle*, cublasLtHandle_t);
STANDS_FOR(lt::Desc*, cublasLtMatmulDesc_t);
STANDS_FOR(lt::Layout*, cublasLtMatrixLayout_t);
STANDS_FOR(lt::Preference*, cublasLtMatmulPreference_t);
STANDS_FOR(lt::Stream*, cudaStream_t);
STANDS_FOR(lt::Algo, cublasLtMatmulAlgo_t);
STANDS_FOR(lt::HeuristicResult, TheirResult);

#define SAME_SIGNATURE(name, result, parameters) \
  static_assert(std::is_same_v<theirs_t<decltype(lt::Api::name)>, decltype(&cublasLt##name)>);
TE_CUBLASLT_FUNCTIONS(SAME_SIGNATURE)

template <class T, class Getter, class Object, class Attribute>
T read(Getter get, const Object& object, Attribute attribute) {
  T value{};
  size_t written = 0;
  const auto handle = reinterpret_cast<theirs_t<decltype(object.get())>>(object.get());
  EXPECT_EQ(get(handle, attribute, &value, sizeof(value), &written), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(written, sizeof(value));
  return value;
}

#define DESC(T, name) \
  read<T>(cublasLtMatmulDescGetAttribute, made.operation, CUBLASLT_MATMUL_DESC_##name)
#define LAYOUT(T, x, name) \
  read<T>(cublasLtMatrixLayoutGetAttribute, made.x, CUBLASLT_MATRIX_LAYOUT_##name)
#define PREFERENCE(T, name) \
  read<T>(cublasLtMatmulPreferenceGetAttribute, preference, CUBLASLT_MATMUL_PREF_##name)

TEST(RealCublasLt, DescriptorsRoundTrip) {
  void* library = open_library(CUBLASLT_PATH);
  ASSERT_NE(library, nullptr);
  const lt::Api api = lt::bind(library);
  EXPECT_GE(api.GetVersion(), 120804u);

  alignas(256) static char memory[1024];
  for (const auto& [type, mode] :
       {std::pair{lt::kE2M1, lt::kVec16UE4M3}, {lt::kE4M3, lt::kVec32UE8M0}}) {
    Matmul matmul{};
    matmul.m = matmul.ldc = matmul.ldd = 64;
    matmul.n = 7;
    matmul.k = 96;
    matmul.a = {memory, memory + 256, type, true, 96};
    matmul.b = {memory + 8, memory + 512, type, false, 96};
    matmul.a.scale_mode = matmul.b.scale_mode = mode;
    matmul.d_type = lt::kBF16;
    matmul.bias = memory + 768;
    matmul.fast_accumulation = matmul.scalars_on_device = true;
    const Descriptors made(api, matmul);
    const auto preference = make_preference(api, matmul, lt::kReduceInComputeType);

    EXPECT_EQ(DESC(int32_t, COMPUTE_TYPE), CUBLAS_COMPUTE_32F);
    EXPECT_EQ(DESC(int32_t, SCALE_TYPE), CUDA_R_32F);
    EXPECT_EQ(DESC(int32_t, TRANSA), CUBLAS_OP_T);
    EXPECT_EQ(DESC(int32_t, TRANSB), CUBLAS_OP_N);
    EXPECT_EQ(DESC(int32_t, POINTER_MODE), CUBLASLT_POINTER_MODE_DEVICE);
    EXPECT_EQ(DESC(int8_t, FAST_ACCUM), 1);
    EXPECT_EQ(DESC(int32_t, A_SCALE_MODE), mode);
    EXPECT_EQ(DESC(int32_t, B_SCALE_MODE), mode);
    EXPECT_EQ(DESC(void*, A_SCALE_POINTER), matmul.a.scales);
    EXPECT_EQ(DESC(void*, B_SCALE_POINTER), matmul.b.scales);
    EXPECT_EQ(DESC(void*, D_SCALE_POINTER), nullptr);
    EXPECT_EQ(DESC(int32_t, EPILOGUE), CUBLASLT_EPILOGUE_BIAS);
    EXPECT_EQ(DESC(void*, BIAS_POINTER), matmul.bias);
    EXPECT_EQ(DESC(int32_t, BIAS_DATA_TYPE), CUDA_R_16BF);
    EXPECT_EQ(LAYOUT(int32_t, a, TYPE), type);
    EXPECT_EQ(LAYOUT(int64_t, a, ROWS), 96);
    EXPECT_EQ(LAYOUT(int64_t, a, COLS), 64);
    EXPECT_EQ(LAYOUT(int64_t, b, ROWS), 96);
    EXPECT_EQ(LAYOUT(int64_t, b, COLS), 7);
    EXPECT_EQ(LAYOUT(int64_t, d, ROWS), 64);
    EXPECT_EQ(LAYOUT(int64_t, d, LD), 64);
    EXPECT_EQ(PREFERENCE(uint64_t, MAX_WORKSPACE_BYTES), kCublasWorkspaceBytes);
    EXPECT_EQ(PREFERENCE(uint32_t, MIN_ALIGNMENT_A_BYTES), 16u);
    EXPECT_EQ(PREFERENCE(uint32_t, MIN_ALIGNMENT_B_BYTES), 8u);
  }
}

}  // namespace
}  // namespace te
