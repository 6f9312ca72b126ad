// The CUDA runtime's allocations, page-locked memory and copies.
#include <sys/mman.h>

#include <utility>

#include "machine.h"

using namespace cardsim;

// Once a run has gone dry, nothing reads its large blocks again, so the host can have their pages back.
static void release_large_blocks(Machine& m) {
  constexpr size_t kLargeBytes = 8 << 20;  // torch keeps small tensors in blocks of 2 MiB
  static bool released = false;
  if (std::exchange(released, true)) return;
  for (auto& [address, block] : m.blocks)
    if (block.bytes >= kLargeBytes) madvise(bytes_of((void*)address), block.bytes, MADV_DONTNEED);
}

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  LOCKED;
  *total = card(current).bytes;
  *free = *total - card(current).used;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  LOCKED;
  Card& here = card(current);
  if (here.used + bytes > here.bytes) return fail(cudaErrorMemoryAllocation);
  if (!m.base)
    m.next = m.base =
        uintptr_t(mmap(nullptr, 2 * kShadowOffset, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  uintptr_t shadow = (m.next + (2 << 20)) & ~uintptr_t((2 << 20) - 1);
  m.next = shadow + bytes;
  mprotect((void*)shadow, bytes, PROT_READ | PROT_WRITE);
  if (!cardsim_dry()) memset((void*)shadow, 0xFF, bytes);  // NaN, so that reading what nobody wrote shows
  here.used += bytes;
  m.counters->peak_bytes = std::max<double>(m.counters->peak_bytes, here.used);
  m.blocks[shadow + kShadowOffset] = {bytes, current};
  *pointer = (void*)(shadow + kShadowOffset);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  cudaDeviceSynchronize();
  LOCKED;
  auto block = block_at(pointer);
  madvise(bytes_of(pointer), block->second.bytes, MADV_DONTNEED);
  m.cards[block->second.device].used -= block->second.bytes;
  m.blocks.erase(block);
  return cudaSuccess;
}

static cudaError_t pin(void* pointer, size_t bytes) {
  LOCKED;
  card(current);
  if (is_pinned(pointer)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  m.pinned[uintptr_t(pointer)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  return getenv("CARDSIM_FAIL_HOST_REGISTER") ? fail(cudaErrorMemoryAllocation) : pin(pointer, bytes);
}

cudaError_t cudaHostUnregister(void* pointer) {
  LOCKED;
  for (Stream* stream : m.streams) host_sees(stream->clock);
  return m.pinned.erase(uintptr_t(pointer)) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return posix_memalign(pointer, 4096, bytes) ? fail(cudaErrorMemoryAllocation) : pin(*pointer, bytes);
}

cudaError_t cudaFreeHost(void* pointer) {
  cudaHostUnregister(pointer);
  free(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  LOCKED;
  *out = {};
  out->type = on_card(pointer)     ? cudaMemoryTypeDevice
              : is_pinned(pointer) ? cudaMemoryTypeHost
                                   : cudaMemoryTypeUnregistered;
  out->device = on_card(pointer) ? block_at(pointer)->second.device : current;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t handle) {
  LOCKED;
  Stream& stream = stream_of(handle);
  bool down = !on_card(to);  // to the host
  bool up = !on_card(from);  // from the host
  if (down) {
    m.counters->bytes_down += bytes;
  } else if (up) {
    m.counters->bytes_up += bytes;
  }
  if (open_call) {
    if (down) {
      memset(to, 0, bytes);
      open_call->read_back = true;
    }
    return launch(handle);
  }
  Access when = enqueue(stream, "a copy");
  m.counters->launches++;
  if (cardsim_dry()) {
    release_large_blocks(m);
    if (bytes <= kSmallBytes)
      memmove(bytes_of(to), bytes_of(from), bytes);
    else if (down && !is_pinned(to))
      memset(to, 0, bytes);
    Card& here = m.cards[stream.device];
    if (down || up) stream.busy_until = std::max(stream.busy_until, here.link_busy_until[down]);
    occupy(stream, kLaunchSeconds + bytes / (down || up ? m.link_rate : here.memory_rate / 2));
    if (down || up) here.link_busy_until[down] = stream.busy_until;
  } else {
    if (!up) touch(stream, from, bytes, false, down ? "a copy to the host" : "a copy");
    if (!down) touch(stream, to, bytes, true, up ? "a copy from the host" : "a copy");
    if (down && is_pinned(to)) {
      m.copies.push_back({when, (char*)to, bytes, {bytes_of(from), bytes}, 0, true});
      return cudaSuccess;
    }
    if (up && is_pinned(from)) {
      auto feeds = [&](HostCopy& c) { return c.to_host && c.host < (char*)from + bytes && from < c.host + c.bytes; };
      if (std::ranges::any_of(m.copies, feeds)) settle(stream.clock);
      m.copies.push_back({when, (char*)from, bytes, {}, hash_of((char*)from, bytes), false});
    }
    memmove(bytes_of(to), bytes_of(from), bytes);
  }
  if (down && !is_pinned(to)) host_waits(stream.clock, stream.busy_until, lock);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t handle) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t handle) {
  if (open_call) return launch(handle);
  LOCKED;
  enqueue(stream_of(handle), "");
  m.counters->launches++;
  if (!cardsim_dry()) {
    touch(stream_of(handle), to, bytes, true, "a memset");
    memset(bytes_of(to), value, bytes);
  }
  return cudaSuccess;
}

}  // extern "C"
