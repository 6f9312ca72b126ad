// The simulated machine's state, and the checks on the order of its work.
#include "machine.h"

#include <execinfo.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <sstream>
#include <string_view>
#include <thread>

namespace cardsim {

void merge(Clock& into, const Clock& other) {
  for (auto [stream, count] : other) into[stream] = std::max(into[stream], count);
}

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// Whether `access` is known to have ended, for somebody whose clock is `clock`.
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

Machine::Machine() {
  int file =
      open((getenv("CARDSIM_OUT") + ("/" + std::to_string(getpid())) + ".counters").c_str(), O_RDWR | O_CREAT, 0600);
  ftruncate(file, sizeof(Counters));
  counters = (Counters*)mmap(nullptr, sizeof(Counters), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  std::vector<Card> all;
  for (auto& entry : split(getenv("CARDSIM_CARDS"), ',')) {  // name:GiB:capability:TFLOP/s:GB/s
    auto fields = split(entry, ':');
    auto capability = split(fields[2], '.');
    all.push_back({int(all.size()), "Simulated " + fields[0], size_t(stod(fields[1]) * (1 << 30)), stoi(capability[0]),
                   stoi(capability[1]), 1e12 * stod(fields[3]), 1e9 * stod(fields[4])});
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

Machine& machine() {
  static auto* instance = new Machine;  // outlives torch's static destructors
  return *instance;
}

cudaError_t fail(cudaError_t error) {
  last_error = error;
  return error;
}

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

// The first use of a card opens a context on it.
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

// The handles 0 to 2 are CUDA's names for the default stream.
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
    if (copy.to_host)
      memcpy(copy.host, copy.arriving.data(), copy.bytes);
    else if (hash_of(copy.host, copy.bytes) != copy.hash)
      report("page-locked memory was overwritten before its copy to the card had ended");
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

// Split the span that contains `at`, so that one begins there.
void cut(uintptr_t at) {
  auto& spans = machine().spans;
  auto after = spans.lower_bound(at);
  if (after == spans.begin() || std::prev(after)->second.end <= at) return;
  spans[at] = std::prev(after)->second;
  std::prev(spans.find(at))->second.end = at;
}

// Note an access to card memory, and report each earlier one that conflicts and is not ordered before it.
void touch(Stream& stream, const void* pointer, size_t bytes, bool write, const char* what) {
  auto& spans = machine().spans;
  uintptr_t start = uintptr_t(pointer), end = start + bytes;
  if (!bytes) return;
  Access access{stream.id, stream.clock[stream.id], what};
  auto check = [&](const Access& earlier, const char* verb) {
    if (!behind(earlier, stream.clock))
      report(std::string("race between streams: ") + what + (write ? " writes" : " reads") + " memory that " +
             earlier.what + verb);
  };
  cut(start);
  cut(end);
  for (auto span = spans.lower_bound(start); span != spans.end() && span->first < end;) {
    check(span->second.write, " writes");
    if (write) {
      for (auto& [_, read] : span->second.reads) check(read, " reads");
      span = spans.erase(span);
    } else {
      span->second.reads[stream.id] = access;
      ++span;
    }
  }
  if (write) spans[start] = {end, access, {}};
}

bool on_card(const void* p) { return block_at(p) != machine().blocks.end(); }

bool is_pinned(const void* p) {
  return containing(machine().pinned, p, [](size_t n) { return n; }) != machine().pinned.end();
}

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
  action.sa_sigaction = on_crash;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
}

cudaError_t launch(void* handle, dim3 grid) {
  LOCKED;
  Stream& stream = stream_of(handle);
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535) return fail(cudaErrorInvalidConfiguration);
  if (stream.device != current) return fail(cudaErrorInvalidResourceHandle);
  const Card& here = m.cards[current];
  if (10 * here.major + here.minor < kOldestCapability) return fail(cudaErrorNoKernelImageForDevice);
  enqueue(stream, "");
  m.counters->launches++;
  if (open_call) {
    open_call->launches++;
    open_call->stream = &stream;
    open_call->device = current;
  } else {
    report("a kernel outside torch's operators was launched, and could not be computed");
  }
  return cudaSuccess;
}

}  // namespace cardsim
