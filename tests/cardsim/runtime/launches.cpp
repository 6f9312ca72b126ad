// Kernel launches, by the CUDA runtime and by cuBLAS.
#include "machine.h"

using namespace cardsim;

static thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} configuration;

extern "C" {

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared = configuration.shared;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(void** kernel, void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void*, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream, grid);
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream, grid);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->stream, config->gridDim);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  Card& here = machine().cards.at(current);
  out->ptxVersion = out->binaryVersion = 10 * here.major + std::min(here.minor, 6);  // 8.9 runs the code for 8.6
  out->maxThreadsPerBlock = 1024;
  out->numRegs = 32;
  out->sharedSizeBytes = 0;
  out->maxDynamicSharedSizeBytes = 48 << 10;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 4;
  return cudaSuccess;
}

// cuBLAS

static thread_local void* blas_stream;

static void note_compute_type(int type) {
  constexpr int kCompute16F = 64;
  if (open_call) open_call->fp16_sums = type == kCompute16F;
}

int cublasLtMatmulDescCreate(void**, int compute_type, int) {
  note_compute_type(compute_type);
  return 0;
}

int cublasGemmEx(void*, int, int, int, int, int, void*, void*, int, int, void*, int, int, void*, void*, int, int,
                 int compute_type, int) {
  note_compute_type(compute_type);
  return launch(blas_stream);
}

int cublasCreate_v2(void** handle) {
  *handle = new char;
  return 0;
}

int cublasSetStream_v2(void*, void* stream) {
  blas_stream = stream;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   size_t, void* stream) {
  return launch(stream);
}

#define PRODUCT(name) \
  int cublas##name() { return launch(blas_stream); }
PRODUCT(GemmStridedBatchedEx);
PRODUCT(SgemmEx);
PRODUCT(DotEx);
PRODUCT(Sgemm_v2);
PRODUCT(SgemmStridedBatched);
PRODUCT(Sgemv_v2);
PRODUCT(Sdot_v2);
PRODUCT(Dgemm_v2);
PRODUCT(DgemmStridedBatched);
PRODUCT(Dgemv_v2);
PRODUCT(Ddot_v2);

#define NOTHING(name) \
  int name() { return 0; }
NOTHING(cublasDestroy_v2);
NOTHING(cublasGetMathMode);
NOTHING(cublasSetMathMode);
NOTHING(cublasSetWorkspace_v2);
NOTHING(cublasGetPointerMode_v2);
NOTHING(cublasSetPointerMode_v2);
NOTHING(cublasSetSmCountTarget);
NOTHING(cublasLtMatmulDescDestroy);
NOTHING(cublasLtMatmulDescSetAttribute);
NOTHING(cublasLtMatmulPreferenceCreate);
NOTHING(cublasLtMatmulPreferenceDestroy);
NOTHING(cublasLtMatmulPreferenceSetAttribute);
NOTHING(cublasLtMatrixLayoutCreate);
NOTHING(cublasLtMatrixLayoutDestroy);
NOTHING(cublasLtMatrixLayoutSetAttribute);

}  // extern "C"
