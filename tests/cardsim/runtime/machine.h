// Stands in for the CUDA runtime, the driver, NVML and cuBLAS. Kernels do nothing here: ../kernels.cpp fills in values.
//
// Work runs at once, but every stream has a vector clock, so two accesses that no event or wait orders are reported.
// An asynchronous copy to page-locked memory lands only when somebody has waited for it. In a dry run nothing is
// computed: instead each stream is busy for as long as its card would be, and the host really waits for it.
#pragma once
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "../cardsim.h"

namespace cardsim {

using Clock = std::map<int, uint64_t>;  // for each stream, how much of its work lies behind us

struct Stream {
  int id, device, priority;
  Clock clock;
  double busy_until = 0;
};

struct Event {
  int device;
  Clock clock;
  double time = 0;
  uint64_t polled_at = 0;
  int polls = 0;
};

struct Counters {
  double launches, waits, bytes_down, bytes_up, bytes, flops, busy_seconds, peak_bytes;
};

// An operation: the `count`th of its stream.
struct Access {
  int stream = -1;
  uint64_t count = 0;
  const char* what = "";
};

// A range of card memory, with its last write and each stream's last read since then.
struct Span {
  uintptr_t end;
  Access write;
  std::map<int, Access> reads;
};

// An asynchronous copy from or to page-locked memory that nobody has waited for yet.
struct HostCopy {
  Access when;
  char* host;
  size_t bytes;
  std::string arriving;
  size_t hash;
  bool to_host;
};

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

// The result of one cudaMalloc.
struct Block {
  size_t bytes;
  int device;
};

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

  Machine();

  Stream* new_stream(int device, int priority) {
    return streams.emplace_back(new Stream{int(streams.size()), device, priority, {}});
  }
};

Machine& machine();

// Declares `m`, the machine, and `lock`, which holds its mutex to the end of the scope.
#define LOCKED         \
  auto& m = machine(); \
  std::unique_lock lock(m.mutex)

constexpr size_t kContextBytes = size_t(300) << 20;
constexpr double kLaunchSeconds = 3e-6;      // the least that a kernel takes
constexpr double kFastestAttention = 65e12;  // the memory-efficient kernel on an H100
constexpr double kFp16SumsGain = 1.7;        // on GeForce cards; from one public measurement on an RTX 4060
constexpr int kOldestCapability = 75;        // the CUDA 13 builds of torch have no kernels below 7.5
constexpr int kLaunchesBeforeDry = 200;      // enough for a program's self-test
inline thread_local int current = 0;
inline thread_local cudaError_t last_error = cudaSuccess;
inline thread_local Call* open_call = nullptr;

// Errors and findings
cudaError_t fail(cudaError_t error);
void report(const std::string& finding);

// Cards and streams
Card& card(int device);
Stream& stream_of(void* handle);
Access enqueue(Stream& stream, const char* what);
cudaError_t launch(void* handle, dim3 grid = {1, 1, 1});

// Order and time
void merge(Clock& into, const Clock& other);
bool behind(const Access& access, const Clock& clock);
void settle(const Clock& clock);
void host_sees(const Clock& clock);
void host_waits(Clock clock, double until, std::unique_lock<std::recursive_mutex>& lock);
double now();
void occupy(Stream& stream, double seconds);
void sleep_until(double time, std::unique_lock<std::recursive_mutex>& lock);

// Memory
void touch(Stream& stream, const void* pointer, size_t bytes, bool write, const char* what);
size_t hash_of(const char* data, size_t bytes);
bool on_card(const void* p);
bool is_pinned(const void* p);
char* bytes_of(const void* p);

template <class Map>
auto containing(Map& map, const void* pointer, auto size) {
  auto found = map.upper_bound(uintptr_t(pointer));
  if (found == map.begin()) return map.end();
  --found;
  return uintptr_t(pointer) < found->first + size(found->second) ? found : map.end();
}

inline auto block_at(const void* p) {
  return containing(machine().blocks, p, [](Block& b) { return b.bytes; });
}

std::vector<std::string> split(const std::string& text, char by);

}  // namespace cardsim
