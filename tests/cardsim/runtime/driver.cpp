// The CUDA driver and NVML.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>

#include "machine.h"

using namespace cardsim;

extern "C" {

static int unsupported() { return cudaErrorNotSupported; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = (void*)unsupported;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

int cuInit(unsigned) { return unsupported(); }  // or NVRTC would ask for the driver's private tables

int cuGetErrorString(int, const char** text) {
  *text = "not simulated";
  return 0;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = machine().cards.at(device).context;
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = &machine();
  return 0;
}

int cuModuleLoadData(void** module, const void*) {
  *module = &machine();
  return 0;
}

int cuModuleGetFunction(void** function, void*, const char*) {
  *function = &machine();
  return 0;
}

int cuLaunchKernel(void*, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned, unsigned, void* stream,
                   void**, void**) {
  return launch(stream, {x, y, z});
}

int cuMemHostGetDevicePointer_v2(void** pointer, void* host, unsigned) {
  LOCKED;
  *pointer = host;
  return !is_pinned(host);
}

// Unlike the real ones, these two block the calling thread.
int cuStreamWriteValue32_v2(void* handle, std::atomic<uint32_t>* address, uint32_t value, unsigned) {
  LOCKED;
  if (!is_pinned(address)) return 1;
  enqueue(stream_of(handle), "");
  m.counters->launches++;
  sleep_until(stream_of(handle).busy_until, lock);
  settle(stream_of(handle).clock);
  *address = value;
  return 0;
}

int cuStreamWaitValue32_v2(void*, std::atomic<uint32_t>* address, uint32_t value, unsigned) {
  while (int32_t(*address - value) < 0) usleep(100);
  LOCKED;
  m.counters->launches++;
  return 0;
}

// NVML, which torch asks for the card count and when memory runs out

int nvmlInit() { return 0; }

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetCount_v2(int* count) {
  *count = split(getenv("CARDSIM_CARDS"), ',').size();
  return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char*, void**) { return 0; }

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return 0;
}

int nvmlDeviceGetNvLinkRemoteDeviceType() { return 3; }

int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return 3; }

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = CUDART_VERSION;
  return 0;
}

}  // extern "C"
