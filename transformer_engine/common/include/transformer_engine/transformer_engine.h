/* Status codes and tensor descriptions shared by the whole C API.
 *
 * Every struct is plain data: zero-initialise it, then set what you need. No function allocates
 * device memory, synchronises or aborts. Work on a GPU is queued on the given stream; work on the
 * host is finished when the call returns.
 */
#ifndef TRANSFORMER_ENGINE_TRANSFORMER_ENGINE_H_
#define TRANSFORMER_ENGINE_TRANSFORMER_ENGINE_H_

#include <stddef.h>
#include <stdint.h>

#if !defined(_WIN32)
#define NVTE_API __attribute__((visibility("default")))
#elif defined(NVTE_BUILDING_CORE)
#define NVTE_API __declspec(dllexport)
#else
#define NVTE_API __declspec(dllimport)
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  kNVTESuccess = 0,
  kNVTEInvalidArgument = 1,
  kNVTENotSupported = 2, /* a valid request that this build, GPU or library cannot serve */
  kNVTERuntimeError = 3  /* CUDA, cuBLASLt or the operating system failed */
} NVTEStatus;

/* The message of this thread's latest failure. Valid until the thread's next failure. */
NVTE_API const char* nvte_last_error(void);

typedef enum {
  kNVTEByte = 0,
  kNVTEInt16 = 1,
  kNVTEInt32 = 2,
  kNVTEInt64 = 3,
  kNVTEFloat32 = 4,
  kNVTEFloat16 = 5,
  kNVTEBFloat16 = 6,
  kNVTEFloat8E4M3 = 7,
  kNVTEFloat8E5M2 = 8,
  kNVTEFloat8E8M0 = 9,
  kNVTEFloat4E2M1 = 10
} NVTEDType;

typedef enum {
  kNVTEHighPrecision = 0, /* FP32, FP16 or BF16 without scales */
  kNVTEMXFP8 = 1,         /* E4M3 or E5M2, one E8M0 scale per 32 */
  kNVTENVFP4 = 2,         /* E2M1, one E4M3 scale per 16, one FP32 amax per copy */
  kNVTEFP8 = 3,           /* E4M3 or E5M2, one FP32 scale per copy */
  kNVTEFP8Block1D = 4,    /* E4M3 or E5M2, one FP32 scale per 128 */
  kNVTEFP8Block2D = 5     /* E4M3 or E5M2, one FP32 scale per 128x128 tile */
} NVTEScalingMode;

/* How a quantized copy is stored. nvte_get_copy_sizes gives the shapes. */
typedef enum {
  /* Unpadded data and row-major scales. The column copy is transposed, except MXFP8's. */
  kNVTELayoutPlain = 0,
  /* What block-scaled tensor cores read: data zero-padded to multiples of 32 both ways, the column
   * copy transposed, one-byte scales swizzled in 128x4 tiles. FP32 scales stay as they are. */
  kNVTELayoutGemm = 1,
  /* MXFP8 for Hopper: as above, but the cast raises block scales so that all but the outlier blocks
   * of a stored row share one. SM90 multiplies it without converting it first. */
  kNVTELayoutFolded = 2
} NVTELayout;

typedef void* NVTEStream; /* a cudaStream_t; ignored on the host */

enum { kNVTEHost = -1 }; /* the `device` of host memory */

/* Rows and columns are each limited to this, and their product to 2^40. */
#define NVTE_MAX_EXTENT INT64_C(2147483392)

typedef struct {
  void* data;   /* NULL if the tensor has no such copy; an empty tensor needs none */
  void* scales; /* 16-byte aligned */
  float* amax;  /* NVFP4 only */
} NVTECopy;

/* A [rows, cols] matrix. A high-precision one keeps its values in rowwise.data. */
typedef struct {
  int32_t device; /* a CUDA device index, or kNVTEHost */
  NVTEDType dtype;
  NVTEScalingMode scaling;
  NVTELayout layout;
  int32_t hadamard; /* NVFP4: the column copy holds the random Hadamard transform */
  int64_t rows, cols;
  int64_t row_stride, col_stride; /* in elements; high precision only */
  NVTECopy rowwise;               /* blocks run along each row */
  NVTECopy columnwise;            /* blocks run along each column */
  int32_t power_of_two_scales;    /* FP32 scales: a cast rounds them down, a GEMM relies on it */
} NVTETensor;

typedef struct {
  int64_t data_rows, data_row_bytes;
  int64_t scale_rows, scale_row_bytes;
} NVTECopySizes;

/* What to allocate for one copy of a quantized tensor. The tensor's pointers are not read. */
NVTE_API NVTEStatus nvte_get_copy_sizes(const NVTETensor* tensor, int columnwise,
                                        NVTECopySizes* sizes);

/* For callers that prefer a handle to a struct of their own. The handle owns no data. */
typedef enum {
  kNVTERowwiseData = 0,
  kNVTEColumnwiseData = 1,
  kNVTERowwiseScaleInv = 2,
  kNVTEColumnwiseScaleInv = 3,
  kNVTEAmax = 4,
  kNVTEColumnwiseAmax = 5
} NVTETensorParam;

/* Describes a contiguous matrix in the plain layout, with no pointers set. */
NVTE_API NVTEStatus nvte_create_tensor(NVTEScalingMode scaling, NVTEDType dtype, int64_t rows,
                                       int64_t cols, int device, NVTETensor** tensor);
NVTE_API NVTEStatus nvte_set_tensor_param(NVTETensor* tensor, NVTETensorParam param, void* pointer);
NVTE_API void nvte_destroy_tensor(NVTETensor* tensor);

#ifdef __cplusplus
}
#endif
#endif /* TRANSFORMER_ENGINE_TRANSFORMER_ENGINE_H_ */
