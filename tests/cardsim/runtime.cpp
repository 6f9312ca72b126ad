// Stands in for the CUDA runtime, the driver, NVML and cuBLAS. Kernels do nothing here: kernels.cpp fills in values.
//
// Work runs at once, but every stream has a vector clock, so two accesses that no event or wait orders are reported.
// An asynchronous copy to page-locked memory lands only when somebody has waited for it. In a dry run nothing is
// computed: instead each stream is busy for as long as its card would be, and the host really waits for it.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "cardsim.h"

namespace {

using Clock = std::map<int, uint64_t>;  // for each stream, how much of its work lies behind us

void merge(Clock& into, const Clock& other) {
  for (auto [stream, count] : other) into[stream] = std::max(into[stream], count);
}

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

struct Stream { int id, device, priority; Clock clock; double busy_until = 0; };
struct Event { int device; Clock clock; double time = 0; uint64_t polled_at = 0; int polls = 0; };
struct Counters { double launches, waits, bytes_down, bytes_up, bytes, flops, busy_seconds, peak_bytes; };
struct Access { int stream = -1; uint64_t count = 0; const char* what = ""; };
struct Span { uintptr_t end; Access write; std::map<int, Access> reads; };
struct HostCopy { Access when; char* host; size_t bytes; std::string arriving; size_t hash; bool to_host; };
struct Card {
  int index;
  std::string name;
  size_t bytes;
  int major, minor;
  double flop_rate, memory_rate;
  double link_busy_until[2] = {};  // for each direction
  size_t used = 0;
  Stream* main = nullptr;
  bool context = false;
};
struct Block { size_t bytes; int device; };

bool behind(const Access& access, const Clock& clock) {
  auto found = clock.find(access.stream);
  return access.stream < 0 || (found != clock.end() && found->second >= access.count);
}

std::vector<std::string> split(const std::string& text, char by) {
  std::vector<std::string> parts;
  std::stringstream stream(text);
  for (std::string part; std::getline(stream, part, by);) parts.push_back(part);
  return parts;
}

struct Machine {
  std::recursive_mutex mutex;
  std::vector<Card> cards;
  std::vector<Stream*> streams;
  Clock host;
  std::map<uintptr_t, Block> blocks;
  std::map<uintptr_t, size_t> pinned;
  std::map<uintptr_t, Span> spans;
  std::list<HostCopy> copies;
  std::set<std::string> reported;
  uintptr_t base = 0, next = 0;
  uint64_t enqueued = 0;
  Counters* counters;  // in a file, so that they outlast a killed process
  double link_rate = 1e9 * atof(getenv("CARDSIM_LINK"));

  Machine() {
    int file = open((getenv("CARDSIM_OUT") + ("/" + std::to_string(getpid())) + ".counters").c_str(), O_RDWR | O_CREAT, 0600);
    ftruncate(file, sizeof(Counters));
    counters = (Counters*)mmap(nullptr, sizeof(Counters), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    std::vector<Card> all;
    for (auto& entry : split(getenv("CARDSIM_CARDS"), ',')) {  // name:GiB:capability:TFLOP/s:GB/s
      auto fields = split(entry, ':');
      auto capability = split(fields[2], '.');
      all.push_back({int(all.size()), "Simulated " + fields[0], size_t(stod(fields[1]) * (1 << 30)),
                     stoi(capability[0]), stoi(capability[1]), 1e12 * stod(fields[3]), 1e9 * stod(fields[4])});
    }
    if (const char* visible = getenv("CUDA_VISIBLE_DEVICES")) {
      for (auto& entry : split(visible, ',')) {
        if (entry.empty()) break;
        size_t index = entry.starts_with("GPU-") ? entry.back() - '0' : atoi(entry.c_str());
        if (index >= all.size()) break;
        cards.push_back(all[index]);
      }
    } else {
      cards = all;
    }
    for (size_t i = 0; i < cards.size(); i++) cards[i].main = new_stream(i, 0);
  }

  Stream* new_stream(int device, int priority) {
    return streams.emplace_back(new Stream{int(streams.size()), device, priority, {}});
  }
};

Machine& machine() {
  static auto* instance = new Machine;  // outlives torch's static destructors
  return *instance;
}

#define LOCKED auto& m = machine(); std::unique_lock lock(m.mutex)

constexpr size_t kContextBytes = size_t(300) << 20;
constexpr double kLaunchSeconds = 3e-6;  // the least that a kernel takes
constexpr double kFastestAttention = 65e12;  // the memory-efficient kernel on an H100
constexpr int kLaunchesBeforeDry = 200;  // enough for a program's self-test
thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local Call* open_call = nullptr;
thread_local struct { dim3 grid, block; size_t shared; void* stream; } configuration;

cudaError_t fail(cudaError_t error) { return last_error = error; }

void report(const std::string& finding) {
  if (!machine().reported.insert(finding).second) return;
  if (FILE* file = fopen((getenv("CARDSIM_OUT") + std::string("/findings")).c_str(), "a")) {
    fprintf(file, "%s\n", finding.c_str());
    fclose(file);
  }
  if (getenv("CARDSIM_ABORT")) {
    fprintf(stderr, "cardsim: %s\n", finding.c_str());
    abort();
  }
}

Card& card(int device) {
  auto& m = machine();
  Card& card = m.cards.at(device);
  if (!card.context) {
    if (std::ranges::any_of(m.cards, &Card::context) && !getenv("CARDSIM_MANY_CONTEXTS"))
      report("one process holds contexts on two cards, which wastes memory on one of them");
    card.context = true;
    card.used += kContextBytes;
  }
  return card;
}

Stream& stream_of(void* handle) { return uintptr_t(handle) <= 2 ? *card(current).main : *static_cast<Stream*>(handle); }

Access enqueue(Stream& stream, const char* what) {
  auto& m = machine();
  m.enqueued++;
  merge(stream.clock, m.host);
  return {stream.id, ++stream.clock[stream.id], what};
}

size_t hash_of(const char* data, size_t bytes) { return std::hash<std::string_view>{}({data, bytes}); }

// Finish the copies that lie behind `clock`.
void settle(const Clock& clock) {
  std::erase_if(machine().copies, [&](HostCopy& copy) {
    if (!behind(copy.when, clock)) return false;
    if (copy.to_host) memcpy(copy.host, copy.arriving.data(), copy.bytes);
    else if (hash_of(copy.host, copy.bytes) != copy.hash) report("page-locked memory was overwritten before its copy to the card had ended");
    return true;
  });
}

void host_sees(const Clock& clock) {
  merge(machine().host, clock);
  settle(machine().host);
}

void occupy(Stream& stream, double seconds) {
  if (cardsim_dry()) stream.busy_until = std::max(stream.busy_until, now()) + seconds;
}

void sleep_until(double time, std::unique_lock<std::recursive_mutex>& lock) {
  lock.unlock();
  if (time > now()) std::this_thread::sleep_for(std::chrono::duration<double>(time - now()));
  lock.lock();
}

void host_waits(Clock clock, double until, std::unique_lock<std::recursive_mutex>& lock) {
  machine().counters->waits++;
  sleep_until(until, lock);
  host_sees(clock);
}

void cut(uintptr_t at) {
  auto& spans = machine().spans;
  auto after = spans.lower_bound(at);
  if (after == spans.begin() || std::prev(after)->second.end <= at) return;
  spans[at] = std::prev(after)->second;
  std::prev(spans.find(at))->second.end = at;
}

void touch(Stream& stream, const void* pointer, size_t bytes, bool write, const char* what) {
  auto& spans = machine().spans;
  uintptr_t start = uintptr_t(pointer), end = start + bytes;
  if (!bytes) return;
  Access access{stream.id, stream.clock[stream.id], what};
  auto check = [&](const Access& earlier, const char* verb) {
    if (!behind(earlier, stream.clock))
      report(std::string("race between streams: ") + what + (write ? " writes" : " reads") + " memory that " + earlier.what + verb);
  };
  cut(start);
  cut(end);
  for (auto span = spans.lower_bound(start); span != spans.end() && span->first < end;) {
    check(span->second.write, " writes");
    if (write) {
      for (auto& [_, read] : span->second.reads) check(read, " reads");
      span = spans.erase(span);
    } else {
      (span++)->second.reads[stream.id] = access;
    }
  }
  if (write) spans[start] = {end, access, {}};
}

template <class Map> auto containing(Map& map, const void* pointer, auto size) {
  auto found = map.upper_bound(uintptr_t(pointer));
  if (found == map.begin()) return map.end();
  --found;
  return uintptr_t(pointer) < found->first + size(found->second) ? found : map.end();
}
auto block_at(const void* p) { return containing(machine().blocks, p, [](Block& b) { return b.bytes; }); }
bool on_card(const void* p) { return block_at(p) != machine().blocks.end(); }
bool is_pinned(const void* p) { return containing(machine().pinned, p, [](size_t n) { return n; }) != machine().pinned.end(); }
char* bytes_of(const void* p) { return (char*)p - (on_card(p) ? kShadowOffset : 0); }

void on_crash(int number, siginfo_t* info, void*) {
  if (on_card(info->si_addr)) report("the host dereferenced an address on the card");
  void* frames[40];
  backtrace_symbols_fd(frames, backtrace(frames, 40), STDERR_FILENO);
  signal(number, SIG_DFL);
  raise(number);
}

__attribute__((constructor)) void watch_for_crashes() {
  struct sigaction action = {};
  action.sa_sigaction = on_crash, action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
}

cudaError_t launch(void* handle, dim3 grid = {1, 1, 1}) {
  LOCKED;
  Stream& stream = stream_of(handle);
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535) return fail(cudaErrorInvalidConfiguration);
  if (stream.device != current) return fail(cudaErrorInvalidResourceHandle);
  enqueue(stream, "");
  m.counters->launches++;
  if (open_call) {
    open_call->launches++, open_call->stream = &stream, open_call->device = current;
  } else {
    report("a kernel outside torch's operators was launched, and could not be computed");
  }
  return cudaSuccess;
}

}  // namespace

extern "C" {

void cardsim_set_call(Call* call) { open_call = call; }
void cardsim_launch(void* stream) { launch(stream); }
bool cardsim_dry() {
  static bool dry = getenv("CARDSIM_DRY");
  return dry && machine().counters->launches > kLaunchesBeforeDry;
}
void cardsim_spend(const Call* call, double bytes, double flops, bool half, bool attention) {
  LOCKED;
  Card& here = m.cards[call->device];
  double rate = here.flop_rate / (half ? 1 : here.major >= 8 ? 2 : 4);
  if (attention) rate = std::min(0.4 * rate, kFastestAttention);
  double seconds = std::max({bytes / here.memory_rate, flops / rate, call->launches * kLaunchSeconds});
  m.counters->bytes += bytes, m.counters->flops += flops, m.counters->busy_seconds += seconds;
  occupy(*static_cast<Stream*>(call->stream), seconds);
}
void cardsim_access(const Call* call, const void* start, size_t bytes, bool write, const char* what) {
  LOCKED;
  touch(*static_cast<Stream*>(call->stream), start, bytes, write, what);
}
void cardsim_counters(void* out) { LOCKED; memcpy(out, m.counters, sizeof(Counters)); }

// Cards

cudaError_t cudaGetDeviceCount(int* count) { return (*count = machine().cards.size()) ? cudaSuccess : fail(cudaErrorNoDevice); }
cudaError_t cudaGetDevice(int* device) { *device = current; return cudaSuccess; }
cudaError_t cudaSetDevice(int device) {
  LOCKED;
  if (size_t(device) >= m.cards.size()) return fail(cudaErrorInvalidDevice);
  card(current = device);
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  Card& card = machine().cards.at(device);
  *p = {};
  strcpy(p->name, card.name.c_str());
  p->uuid.bytes[15] = p->pciBusID = card.index;
  p->totalGlobalMem = card.bytes, p->major = card.major, p->minor = card.minor;
  p->warpSize = 32, p->multiProcessorCount = 82, p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 1536;
  p->maxBlocksPerMultiProcessor = 16, p->regsPerBlock = p->regsPerMultiprocessor = 65536, p->l2CacheSize = 6 << 20;
  p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024, p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = INT32_MAX, p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->sharedMemPerBlock = 48 << 10;
  p->sharedMemPerMultiprocessor = p->sharedMemPerBlockOptin = (card.major < 8 ? 64 : card.minor ? 99 : 163) << 10;
  p->canMapHostMemory = p->unifiedAddressing = p->hostRegisterSupported = 1;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp p;
  cudaGetDeviceProperties(&p, device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = p.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = p.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = p.multiProcessorCount; break;
    case cudaDevAttrMaxGridDimX: *value = INT32_MAX; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = p.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = p.sharedMemPerBlockOptin; break;
    default: *value = 1024;
  }
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { *can = 0; return cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { *least = 0, *greatest = -5; return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { *version = CUDART_VERSION; return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { *version = CUDART_VERSION; return cudaSuccess; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  LOCKED;
  *total = card(current).bytes, *free = *total - card(current).used;
  return cudaSuccess;
}
cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  LOCKED;
  Card& here = card(current);
  if (here.used + bytes > here.bytes) return fail(cudaErrorMemoryAllocation);
  if (!m.base) m.next = m.base = uintptr_t(mmap(nullptr, 2 * kShadowOffset, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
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
cudaError_t cudaFreeHost(void* pointer) { cudaHostUnregister(pointer); free(pointer); return cudaSuccess; }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  LOCKED;
  *out = {};
  out->type = on_card(pointer) ? cudaMemoryTypeDevice : is_pinned(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  out->device = on_card(pointer) ? block_at(pointer)->second.device : current;
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t handle) {
  LOCKED;
  Stream& stream = stream_of(handle);
  bool down = !on_card(to), up = !on_card(from);
  (down ? m.counters->bytes_down : m.counters->bytes_up) += (down || up) * bytes;
  if (open_call) {
    if (down) memset(to, 0, bytes), open_call->read_back = true;
    return launch(handle);
  }
  Access when = enqueue(stream, "a copy");
  m.counters->launches++;
  if (cardsim_dry()) {
    if (bytes <= kSmallBytes) memmove(bytes_of(to), bytes_of(from), bytes);
    else if (down && !is_pinned(to)) memset(to, 0, bytes);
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
  if (!cardsim_dry()) touch(stream_of(handle), to, bytes, true, "a memset"), memset(bytes_of(to), value, bytes);
  return cudaSuccess;
}

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int priority) {
  LOCKED;
  card(current);
  *handle = (cudaStream_t)m.new_stream(current, priority);
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) { return cudaStreamCreateWithPriority(handle, flags, 0); }
cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) { LOCKED; *priority = stream_of(handle).priority; return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  LOCKED;
  host_waits(stream_of(handle).clock, stream_of(handle).busy_until, lock);
  return cudaSuccess;
}
cudaError_t cudaStreamQuery(cudaStream_t handle) {
  LOCKED;
  if (stream_of(handle).busy_until > now()) return cudaErrorNotReady;
  host_sees(stream_of(handle).clock);
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() {
  LOCKED;
  Clock all;
  double until = 0;
  for (Stream* stream : m.streams)
    if (stream->device == current) merge(all, stream->clock), until = std::max(until, stream->busy_until);
  host_waits(all, until, lock);
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) { *status = cudaStreamCaptureStatusNone; return cudaSuccess; }
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long*, cudaGraph_t*,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(handle, status);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) { *handle = (cudaEvent_t) new Event{current}; return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t handle) { delete (Event*)handle; return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
  LOCKED;
  Event& event = *(Event*)handle;
  Stream& stream = stream_of(on);
  if (event.device != stream.device) return fail(cudaErrorInvalidResourceHandle);
  merge(stream.clock, m.host);
  event.clock = stream.clock, event.time = std::max(now(), stream.busy_until);
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t on, unsigned) { return cudaEventRecord(handle, on); }
cudaError_t cudaStreamWaitEvent(cudaStream_t on, cudaEvent_t handle, unsigned) {
  LOCKED;
  Stream& stream = stream_of(on);
  merge(stream.clock, ((Event*)handle)->clock);
  stream.busy_until = std::max(stream.busy_until, ((Event*)handle)->time);
  return cudaSuccess;
}
cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  LOCKED;
  host_waits(((Event*)handle)->clock, ((Event*)handle)->time, lock);
  return cudaSuccess;
}
// The card is as late as it may be: an event has not happened until the host has waited for it, or polls in a loop.
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  LOCKED;
  Event& event = *(Event*)handle;
  if (cardsim_dry()) return event.time > now() ? cudaErrorNotReady : cudaSuccess;
  event.polls = std::exchange(event.polled_at, m.enqueued) == m.enqueued ? event.polls + 1 : 0;
  if (event.polls > 50) host_sees(event.clock);
  bool done = std::ranges::all_of(event.clock, [&](auto entry) { return behind({entry.first, entry.second}, m.host); });
  return done ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (cudaEventQuery(start) || cudaEventQuery(end)) return fail(cudaErrorNotReady);
  *milliseconds = 1e3 * (((Event*)end)->time - ((Event*)start)->time);
  return cudaSuccess;
}

// Kernels

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) { configuration = {grid, block, shared, stream}; return 0; }
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = configuration.grid, *block = configuration.block, *shared = configuration.shared, *stream = configuration.stream;
  return cudaSuccess;
}
cudaError_t __cudaGetKernel(void** kernel, void* function) { *kernel = function; return cudaSuccess; }
cudaError_t __cudaLaunchKernel(void*, dim3 grid, dim3, void**, size_t, cudaStream_t stream) { return launch(stream, grid); }
cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3, void**, size_t, cudaStream_t stream) { return launch(stream, grid); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) { return launch(config->stream, config->gridDim); }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  Card& here = machine().cards.at(current);
  out->ptxVersion = out->binaryVersion = 10 * here.major + std::min(here.minor, 6);  // 8.9 runs the code for 8.6
  out->maxThreadsPerBlock = 1024;
  out->numRegs = 32, out->sharedSizeBytes = 0, out->maxDynamicSharedSizeBytes = 48 << 10;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) { *blocks = 4; return cudaSuccess; }

// The driver

static int unsupported() { return 801; }
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* status) {
  if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = (void*)unsupported;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
int cuInit(unsigned) { return unsupported(); }  // or NVRTC would ask for the driver's private tables
int cuGetErrorString(int, const char** text) { *text = "not simulated"; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) { *flags = 0, *active = machine().cards.at(device).context; return 0; }
int cuCtxGetCurrent(void** context) { *context = &machine(); return 0; }
int cuModuleLoadData(void** module, const void*) { *module = &machine(); return 0; }
int cuModuleGetFunction(void** function, void*, const char*) { *function = &machine(); return 0; }
int cuLaunchKernel(void*, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned, unsigned, void* stream, void**, void**) {
  return launch(stream, {x, y, z});
}
int cuMemHostGetDevicePointer_v2(void** pointer, void* host, unsigned) { LOCKED; *pointer = host; return !is_pinned(host); }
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
int nvmlDeviceGetCount_v2(int* count) { *count = split(getenv("CARDSIM_CARDS"), ',').size(); return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void**) { return 0; }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) { *count = 0; return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return 3; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return 3; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { *version = CUDART_VERSION; return 0; }

// cuBLAS

static thread_local void* blas_stream;
int cublasCreate_v2(void** handle) { *handle = new char; return 0; }
int cublasSetStream_v2(void*, void* stream) { blas_stream = stream; return 0; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) { *found = 1; return 0; }
int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, size_t, void* stream) {
  return launch(stream);
}
#define PRODUCT(name) int cublas##name() { return launch(blas_stream); }
PRODUCT(GemmEx) PRODUCT(GemmStridedBatchedEx) PRODUCT(SgemmEx) PRODUCT(DotEx)
PRODUCT(Sgemm_v2) PRODUCT(SgemmStridedBatched) PRODUCT(Sgemv_v2) PRODUCT(Sdot_v2)
PRODUCT(Dgemm_v2) PRODUCT(DgemmStridedBatched) PRODUCT(Dgemv_v2) PRODUCT(Ddot_v2)
#define NOTHING(name) int name() { return 0; }
NOTHING(cublasDestroy_v2) NOTHING(cublasGetMathMode) NOTHING(cublasSetMathMode) NOTHING(cublasSetWorkspace_v2)
NOTHING(cublasGetPointerMode_v2) NOTHING(cublasSetPointerMode_v2) NOTHING(cublasSetSmCountTarget)
NOTHING(cublasLtMatmulDescCreate) NOTHING(cublasLtMatmulDescDestroy) NOTHING(cublasLtMatmulDescSetAttribute)
NOTHING(cublasLtMatmulPreferenceCreate) NOTHING(cublasLtMatmulPreferenceDestroy) NOTHING(cublasLtMatmulPreferenceSetAttribute)
NOTHING(cublasLtMatrixLayoutCreate) NOTHING(cublasLtMatrixLayoutDestroy) NOTHING(cublasLtMatrixLayoutSetAttribute)

}  // extern "C"
