// Stands in for libcuda and libcublas, so that Baton's own GPU code runs where there is no GPU. It
// is strict where the real ones are forgiving by luck:
//
// - work runs only when its stream is waited for, so a missing wait gives a wrong result;
// - new memory is full of NaNs and ends at a guard page, and freeing memory while work is queued
// aborts;
// - a call without a current context fails, as does a wait during a capture;
// - a block's threads take turns in alternating order, so that a missing barrier shows.
//
// It says nothing of speed, or of what only real hardware does.
#include <fcntl.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "shim.h"

#include "../../worker/cuda/src/copy.cu"
#include "../../worker/model/src/cuda/kernels.cu"

namespace {

enum Result {
  OK = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_CONTEXT = 201,
  NOT_FOUND = 500,
  CAPTURING = 900
};
constexpr size_t PAGE = 4096, DEVICE_BYTES = 512 << 20;

[[noreturn]] void fail(const char* reason) {
  fprintf(stderr, "%s\n", reason);
  abort();
}

// ---- Threads and barriers ----

struct Fiber {
  jmp_buf place;
  bool is_done;
  char stack[32 << 10];
};
Fiber fibers[1024];
unsigned fibers_made;
jmp_buf scheduler;
const std::function<void()>* kernel_body;

void fiber_main() {
  for (;;) {
    fibers[threadIdx.x].is_done = true;
    __syncthreads();
    (*kernel_body)();
  }
}

// Not inlined, so that no caller's variable lives across the jump.
[[gnu::noinline]] void resume(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].place, 1);
}

[[gnu::noinline]] void make_fiber(unsigned thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fibers[thread].stack, 0, sizeof fibers[thread].stack};
  makecontext(&context, fiber_main, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

void run_grid(Index grid, unsigned threads, const std::function<void()>& body) {
  gridDim = grid;
  blockDim = {threads, 1, 1};
  kernel_body = &body;
  while (fibers_made < threads) make_fiber(fibers_made++);
  static bool backwards;
  for (unsigned block = 0; block < grid.x * grid.y * grid.z; block++) {
    blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
    for (unsigned thread = 0; thread < threads; thread++) fibers[thread].is_done = false;
    for (unsigned done = 0; done < threads; backwards = !backwards) {
      for (unsigned turn = 0; turn < threads; turn++) {
        const unsigned thread = backwards ? threads - 1 - turn : turn;
        resume(thread);
        if (fibers[thread].is_done) done++;
      }
      if (done != 0 && done != threads) fail("only some of a block's threads reached a barrier");
    }
  }
}

// Copies a launch's arguments, as the driver does.
using Binder = std::function<std::function<void()>(void**)>;
template <typename... Parameters>
Binder binder(void (*kernel)(Parameters...)) {
  return [kernel](void** arguments) -> std::function<void()> {
    const auto next = [&] { return *arguments++; };
    const std::tuple<Parameters...> values{*static_cast<Parameters*>(next())...};
    return [=] { std::apply(kernel, values); };
  };
}
#define KERNEL(name) {#name, binder(name)}
std::map<std::string, Binder> kernels = {
    KERNEL(copy_spans),       KERNEL(embed),  KERNEL(rms_norm), KERNEL(add_bias), KERNEL(gate),
    KERNEL(rotate_and_store), KERNEL(attend), KERNEL(combine),  KERNEL(sample)};

// ---- The driver's state ----

using Work = std::vector<std::function<void()>>;
struct Stream {
  Work queued;
  Work* capture = nullptr;
  void add(std::function<void()> work) { (capture ? *capture : queued).push_back(std::move(work)); }
};
struct Allocation {
  int file;
  size_t bytes;
};
struct Handle {
  int pid, file;
  size_t bytes;
};
struct IpcHandle {
  char bytes[64];
};

std::mutex everything;
thread_local void* current_context;
thread_local std::set<Stream*> streams_used;
std::map<char*, Allocation> allocations;
size_t allocated;

// Its end meets the guard page, as nearly as alignment allows.
size_t padding(size_t bytes) { return (PAGE - bytes % PAGE) % PAGE / 16 * 16; }

char* map(int file, size_t bytes) {
  const size_t pages = (bytes + PAGE - 1) / PAGE * PAGE;
  char* start = (char*)mmap(nullptr, pages + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mmap(start, pages, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
  allocations[start + padding(bytes)] = {file, bytes};
  return start + padding(bytes);
}

Result unmap(char* address) {
  for (Stream* stream : streams_used) {
    if (!stream->queued.empty()) fail("memory was freed while work was queued");
  }
  const auto found = allocations.find(address);
  if (found == allocations.end()) return INVALID_VALUE;
  const auto [file, bytes] = found->second;
  mprotect(address - padding(bytes), padding(bytes) + bytes, PROT_NONE);
  close(file);
  allocations.erase(found);
  return OK;
}

Result finish(Stream* stream) {
  if (stream->capture) return CAPTURING;
  for (auto& work : stream->queued) work();
  stream->queued.clear();
  streams_used.erase(stream);
  return OK;
}

Result queue(Stream* stream, std::function<void()> work) {
  streams_used.insert(stream);
  stream->add(std::move(work));
  return OK;
}

}  // namespace

[[gnu::noinline]] void __syncthreads() {
  if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

// A call that needs no context, and one that does. Each gives the value of its last expression.
#define CALL(name, parameters, ...)   \
  extern "C" int name parameters {    \
    std::lock_guard lock(everything); \
    return (__VA_ARGS__);             \
  }
#define BOUND(name, parameters, ...) \
  CALL(name, parameters, !current_context ? INVALID_CONTEXT : (__VA_ARGS__))

CALL(cuInit, (unsigned), OK)
CALL(cuDriverGetVersion, (int* version), *version = 12080, OK)
CALL(cuDeviceGetCount, (int* count), *count = 2, OK)
CALL(cuDeviceGet, (int* device, int ordinal), *device = ordinal, ordinal < 2 ? OK : INVALID_VALUE)
CALL(cuDeviceGetName, (char* name, int length, int), snprintf(name, length, "Emulated GPU"), OK)
CALL(cuDeviceGetPCIBusId, (char* id, int length, int device),
     snprintf(id, length, "0000:F%d:00.0", device), OK)
CALL(cuDeviceGetUuid_v2, (char* uuid, int device), memset(uuid, device + 1, 16), OK)
CALL(cuDeviceTotalMem_v2, (size_t* bytes, int), *bytes = DEVICE_BYTES, OK)
CALL(cuDeviceCanAccessPeer, (int* can, int, int), *can = !getenv("EMULATED_GPUS_ARE_APART"), OK)
// Attributes 75 and 76 are the compute capability.
CALL(cuDeviceGetAttribute, (int* value, int attribute, int),
     *value = attribute == 75   ? 9
              : attribute == 76 ? 0
                                : 1000,
     OK)
CALL(cuDevicePrimaryCtxRetain, (void** context, int), *context = &everything, OK)
CALL(cuDevicePrimaryCtxRelease_v2, (int), OK)
CALL(cuCtxSetCurrent, (void* context), current_context = context, OK)

BOUND(cuMemGetInfo_v2, (size_t* free, size_t* total), *free = DEVICE_BYTES - allocated,
      *total = DEVICE_BYTES, OK)
BOUND(cuMemAlloc_v2, (char** address, size_t bytes), [&] {
  const int file = memfd_create("gpu", MFD_CLOEXEC);
  if (allocated + bytes > DEVICE_BYTES || ftruncate(file, bytes + PAGE)) {
    return close(file), OUT_OF_MEMORY;
  }
  allocated += bytes, *address = map(file, bytes);
  return memset(*address, 0xff, bytes), OK;
}())
BOUND(cuMemFree_v2, (char* address), allocated -= allocations.at(address).bytes, unmap(address))
BOUND(cuMemGetAddressRange_v2, (char**, size_t* bytes, char* address),
      *bytes = allocations.at(address).bytes, OK)
BOUND(cuIpcGetMemHandle, (Handle * handle, char* address),
      *handle = {getpid(), allocations.at(address).file, allocations.at(address).bytes}, OK)
BOUND(cuIpcOpenMemHandle_v2, (char** address, IpcHandle opaque, unsigned), [&] {
  Handle handle;
  memcpy(&handle, &opaque, sizeof handle);
  const int file =
      open(("/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.file)).c_str(),
           O_RDWR);
  // A process cannot open its own handle.
  if (file < 0 || handle.pid == getpid()) return INVALID_VALUE;
  return *address = map(file, handle.bytes), OK;
}())
BOUND(cuIpcCloseMemHandle, (char* address), unmap(address))
BOUND(cuMemHostRegister_v2, (void*, size_t bytes, unsigned), bytes ? OK : INVALID_VALUE)
BOUND(cuMemHostUnregister, (void*), OK)
BOUND(cuMemHostGetDevicePointer_v2, (void** address, void* host, unsigned), *address = host, OK)
BOUND(cuMemcpyHtoDAsync_v2, (void* to, void* from, size_t bytes, Stream* stream),
      queue(stream, [=] { memcpy(to, from, bytes); }))
BOUND(cuMemcpyDtoHAsync_v2, (void* to, void* from, size_t bytes, Stream* stream),
      queue(stream, [=] { memcpy(to, from, bytes); }))

BOUND(cuStreamCreate, (Stream * *stream, unsigned), *stream = new Stream, OK)
BOUND(cuStreamDestroy_v2, (Stream*), OK)
BOUND(cuStreamSynchronize, (Stream * stream), finish(stream))
BOUND(cuEventCreate, (Stream * **event, unsigned), *event = new Stream*, OK)
BOUND(cuEventDestroy_v2, (Stream * *event), delete event, OK)
BOUND(cuEventRecord, (Stream * *event, Stream* stream), *event = stream, OK)
BOUND(cuEventSynchronize, (Stream * *event), finish(*event))
BOUND(cuStreamBeginCapture_v2, (Stream * stream, int), stream->capture = new Work, OK)
BOUND(cuStreamEndCapture, (Stream * stream, Work** graph), *graph = stream->capture,
      stream->capture = nullptr, OK)
BOUND(cuGraphInstantiateWithFlags, (Work * *copy, Work* graph, unsigned long long),
      *copy = new Work(*graph), OK)
BOUND(cuGraphDestroy, (Work * graph), delete graph, OK)
BOUND(cuGraphExecDestroy, (Work * graph), delete graph, OK)
BOUND(cuGraphLaunch, (Work * graph, Stream* stream), queue(stream, [=] {
        for (auto& work : *graph) work();
      }))

BOUND(cuModuleLoadData, (void** module, const void*), *module = &kernels, OK)
BOUND(cuModuleUnload, (void*), OK)
BOUND(cuModuleGetFunction, (Binder * *kernel, void*, const char* name),
      kernels.count(name) ? (*kernel = &kernels[name], OK) : NOT_FOUND)
BOUND(cuLaunchKernel,
      (Binder * kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned,
       unsigned, Stream* stream, void** arguments, void**),
      !x || !y || !z || y > 65535 || z > 65535 || threads > 1024
          ? INVALID_VALUE
          : queue(stream, [=, body = (*kernel)(arguments)] { run_grid({x, y, z}, threads, body); }))

BOUND(cublasCreate_v2, (Stream * **handle), *handle = new Stream*, OK)
BOUND(cublasDestroy_v2, (Stream * *handle), delete handle, OK)
BOUND(cublasSetStream_v2, (Stream * *handle, Stream* stream), *handle = stream, OK)
BOUND(cublasSetWorkspace_v2, (Stream**, void*, size_t), OK)
// As documented: matrices are stored by columns, and C = alpha op(A) op(B) + beta C. Type 14 is
// bf16, and 0 is f32.
BOUND(cublasGemmEx,
      (Stream * *handle, int a_is_transposed, int b_is_transposed, int m, int n, int k,
       const float* alpha, const Half* a, int a_type, int lda, const Half* b, int b_type, int ldb,
       const float* beta, float* c, int c_type, int ldc, int, int),
      a_type != 14 || b_type != 14 || c_type != 0
          ? INVALID_VALUE
          : queue(*handle, [=, alpha = *alpha, beta = *beta] {
              for (size_t column = 0; column < (size_t)n; column++) {
                for (size_t row = 0; row < (size_t)m; row++) {
                  float sum = 0;
                  for (size_t at = 0; at < (size_t)k; at++) {
                    sum += low(a[a_is_transposed ? at + row * lda : row + at * lda]) *
                           low(b[b_is_transposed ? column + at * ldb : at + column * ldb]);
                  }
                  c[row + column * ldc] =
                      alpha * sum + (beta == 0 ? 0 : beta * c[row + column * ldc]);
                }
              }
            }))
