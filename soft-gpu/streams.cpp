// Streams, events, launches, captures and faults.

#include <setjmp.h>
#include <signal.h>

#include <string>
#include <utility>

#include "driver.h"
#include "kernels.h"
#include "peers.h"

struct CUstream_st {
    int device;
    Work queued;
    unsigned queries = 0;
};

struct CUevent_st {
    int device;
    bool is_recorded, is_reached;
    double time_s;
};

static CUresult sticky;
static sigjmp_buf fault_exit;
static thread_local bool is_running_work;
static struct sigaction host_handler;
// Only the thread-local mode of capture is modelled.
static thread_local CUstream captured_stream;
static thread_local CUgraph captured;

void raise_fault(int error) { siglongjmp(fault_exit, error); }

static void on_bad_access(int, siginfo_t* access, void*) {
    if (is_running_work && contain(access->si_addr)) return;
    if (is_running_work) raise_fault(CUDA_ERROR_ILLEGAL_ADDRESS);
    // The host's own fault: the access is tried again, under the handler that it had before.
    sigaction(SIGSEGV, &host_handler, nullptr);
}

static void set_sticky(CUresult error) {
    sticky = error;
    if (error == CUDA_ERROR_ILLEGAL_ADDRESS && !mps_fault_is_harmless()) scramble_shared_memory();
}

CUresult sticky_error() {
    if (!sticky) set_sticky(mps_news());
    return sticky;
}

CUresult outside_capture() {
    if (captured) captured->is_spoiled = true;
    return captured ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
    REQUIRE(stream, NOT_SUPPORTED);
    REQUIRE(stream->device == context_device, INVALID_HANDLE);
    REQUIRE(stream != captured_stream || !captured->is_spoiled, STREAM_CAPTURE_INVALIDATED);
    (stream == captured_stream ? captured->work : stream->queued).push_back(std::move(work));
    return CUDA_SUCCESS;
}

CUresult run_queued(CUstream stream) {
    static const bool has_handler = [] {
        struct sigaction handler{};
        handler.sa_sigaction = on_bad_access, handler.sa_flags = SA_SIGINFO | SA_NODEFER;
        return sigaction(SIGSEGV, &handler, &host_handler) == 0;
    }();
    REQUIRE(has_handler, OPERATING_SYSTEM);
    obey_strike();
    const Work queued = std::exchange(stream->queued, {});
    if (const int fault = sigsetjmp(fault_exit, 0)) {
        set_sticky((CUresult)fault);
        note_xid(visible_gpus()[context_device], sticky);
        mps_report(sticky);
    }
    mps_note_work(is_running_work = true);
    for (size_t next = 0; next < queued.size() && !sticky_error(); next++) queued[next]();
    mps_note_work(is_running_work = false);
    return sticky;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    NEEDS_CONTEXT;
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    *stream = new CUstream_st{context_device, {}};
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    NEEDS_CONTEXT;
    TRY(outside_capture());
    return run_queued(stream);
}

// Work seems to take a few queries, so that callers see both answers.
CUresult cuStreamQuery(CUstream stream) {
    NEEDS_CONTEXT;
    TRY(outside_capture());
    REQUIRE(stream->queued.empty() || ++stream->queries % 4 == 0, NOT_READY);
    return stream->queued.empty() ? CUDA_SUCCESS : run_queued(stream);
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    NEEDS_CONTEXT;
    REQUIRE(flags == CU_EVENT_DEFAULT, NOT_SUPPORTED);
    *event = new CUevent_st{context_device, false, false, 0};
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    NEEDS_CONTEXT;
    REQUIRE(event->device == context_device, INVALID_HANDLE);
    event->is_recorded = true, event->is_reached = false;
    return enqueue(stream, [=] { event->is_reached = true, event->time_s = clock_s; });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    NEEDS_CONTEXT;
    REQUIRE(start->is_recorded && end->is_recorded, INVALID_HANDLE);
    REQUIRE(start->is_reached && end->is_reached, NOT_READY);
    *milliseconds = (end->time_s - start->time_s) * 1e3;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    NEEDS_CONTEXT;
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, NOT_SUPPORTED);
    int most;
    TRY(cuDeviceGetAttribute(&most, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, context_device));
    REQUIRE(value >= 0 && value <= most, INVALID_VALUE);
    ((Kernel*)function)->shared_bytes_max = value;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
    NEEDS_CONTEXT;
    const Kernel* kernel = (const Kernel*)function;
    Launch shape = {config->gridDimX,  config->gridDimY,       config->gridDimZ,
                    config->blockDimX, config->sharedMemBytes, false};
    for (const CUlaunchAttribute* given = config->attrs; given != config->attrs + config->numAttrs; given++) {
        REQUIRE(given->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, NOT_SUPPORTED);
        shape.overlaps = given->value.programmaticStreamSerializationAllowed;
    }
    const auto [x, y, z, threads, shared_bytes, _] = shape;
    REQUIRE(x > 0 && y > 0 && z > 0 && x < 1u << 31 && y < 1 << 16 && z < 1 << 16, INVALID_VALUE);
    REQUIRE(threads > 0 && threads <= kernel->threads_max && shared_bytes <= kernel->shared_bytes_max, INVALID_VALUE);
    REQUIRE(threads % 32 == 0 && config->blockDimY == 1 && config->blockDimZ == 1 && !extra, NOT_SUPPORTED);
    const std::string parameter((const char*)parameters[0], kernel->parameter_bytes);
    return enqueue(config->hStream, [=] { launch(*kernel, parameter.data(), shape); });
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                        unsigned threads_z, unsigned shared_bytes, CUstream stream, void** parameters, void** extra) {
    const CUlaunchConfig config = {x, y, z, threads, threads_y, threads_z, shared_bytes, stream, nullptr, 0};
    return cuLaunchKernelEx(&config, function, parameters, extra);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    NEEDS_CONTEXT;
    REQUIRE(stream && stream != CU_STREAM_LEGACY, STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!captured, ILLEGAL_STATE);
    REQUIRE(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, NOT_SUPPORTED);
    captured_stream = stream, captured = new CUgraph_st{};
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    NEEDS_CONTEXT;
    REQUIRE(captured && stream == captured_stream, STREAM_CAPTURE_WRONG_THREAD);
    const CUgraph ended = std::exchange(captured, nullptr);
    captured_stream = nullptr;
    *graph = ended->is_spoiled ? nullptr : ended;
    return *graph ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}
