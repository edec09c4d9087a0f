// Streams, events and capture. Work runs as late as CUDA's rules allow, so that a forgotten wait shows.
#include <algorithm>
#include <chrono>
#include <list>
#include <map>
#include <memory>
#include <thread>

#include "emulator.h"

namespace {

struct Work {
    Body run;
    std::vector<std::shared_ptr<Work>> after;
    uint64_t number;  // in the order of queueing
    bool polled = false, done = false;
    std::chrono::steady_clock::time_point finished;

    void end() { run = nullptr, done = true, finished = std::chrono::steady_clock::now(); }
};

}  // namespace

struct CUgraph_st {
    std::vector<Body> steps;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
    struct Capture {
        int mode;
        std::thread::id thread;
        CUgraph_st graph;
        bool invalidated = false;
    };

    int gpu;
    bool blocking;  // whether it takes turns with the legacy default stream
    std::shared_ptr<Work> last;
    std::optional<Capture> capture;
    bool destroyed = false;
};

struct CUevent_st {
    int gpu;
    bool timed;
    std::shared_ptr<Work> work;
    CUstream captured_by = nullptr;
};

namespace {

auto &streams = *new std::list<CUstream_st>;
auto &legacy_streams = *new std::map<int, CUstream>;
thread_local std::map<int, CUstream> per_thread_streams;
thread_local int thread_capture_mode = cudaStreamCaptureModeGlobal;

CUstream new_stream(int gpu, bool blocking) {
    // A destroyed stream stays until its work is done.
    streams.remove_if([](auto &stream) { return stream.destroyed && (!stream.last || stream.last->done); });
    return &streams.emplace_back(gpu, blocking);
}

CUstream_st &resolve(CUstream handle) {
    if (uintptr_t(handle) > uintptr_t(CU_STREAM_PER_THREAD)) {
        auto is_it = [&](const CUstream_st &stream) { return &stream == handle && !stream.destroyed; };
        require(std::ranges::any_of(streams, is_it), CUDA_ERROR_INVALID_HANDLE);
        return *handle;
    }
    require(current_gpu().has_value(), CUDA_ERROR_INVALID_CONTEXT);
    CUstream &stream = (handle == CU_STREAM_PER_THREAD ? per_thread_streams : legacy_streams)[*current_gpu()];
    if (!stream) stream = new_stream(*current_gpu(), true);
    return *stream;
}

bool take_turns(const CUstream_st &one, const CUstream_st &other) {
    CUstream legacy = legacy_streams[one.gpu];
    return one.gpu == other.gpu && one.blocking && other.blocking && (&one == legacy || &other == legacy);
}

// Fails with `status` if there is a capture that `conflicts`, and invalidates every such capture.
void forbid_captures(CUresult status, const std::function<bool(const CUstream_st &)> &conflicts) {
    bool found = false;
    for (CUstream_st &stream : streams)
        if (stream.capture && conflicts(stream)) found = stream.capture->invalidated = true;
    require(!found, status);
}

// Work with nothing to run marks a point in a stream. On an idle stream it is done at once.
std::shared_ptr<Work> new_work(Body run, std::vector<std::shared_ptr<Work>> after) {
    static uint64_t count;
    std::erase_if(after, [](auto &earlier) { return !earlier || earlier->done; });
    auto work = std::make_shared<Work>(std::move(run), std::move(after), ++count);
    if (!work->run && work->after.empty()) work->end();
    return work;
}

// Done when all that is now queued on the GPU is.
std::shared_ptr<Work> all_work(int gpu) {
    std::vector<std::shared_ptr<Work>> lasts;
    for (const CUstream_st &stream : streams)
        if (stream.gpu == gpu) lasts.push_back(stream.last);
    return new_work(nullptr, lasts);
}

void forbid_captures_on(int gpu) {
    forbid_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&](auto &stream) { return stream.gpu == gpu; });
}

// Outside a capture, returns the work, which follows `also_after` as well as what the stream's rules say.
std::shared_ptr<Work> append(CUstream_st &stream, Body run, std::shared_ptr<Work> also_after = nullptr) {
    if (stream.capture) {
        require(!stream.capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        if (run) stream.capture->graph.steps.push_back(std::move(run));
        return nullptr;
    }
    forbid_captures(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, [&](auto &other) { return take_turns(stream, other); });
    std::vector after{also_after};
    for (const CUstream_st &other : streams)
        if (&other == &stream || take_turns(stream, other)) after.push_back(other.last);
    return stream.last = new_work(std::move(run), std::move(after));
}

// Runs the work and all that it must follow. Given a choice, it takes the newest first, which is the order
// that a program is least likely to expect.
void finish(std::vector<std::shared_ptr<Work>> stack) {
    auto pending_oldest_first = [](auto &works) {
        std::erase_if(works, [](auto &work) { return !work || work->done; });
        std::ranges::sort(works, {}, &Work::number);
    };
    pending_oldest_first(stack);
    while (!stack.empty()) {
        std::shared_ptr<Work> work = stack.back();
        pending_oldest_first(work->after);
        if (!work->after.empty()) {
            stack.push_back(work->after.back());
            continue;
        }
        stack.pop_back();
        if (work->done) continue;
        if (work->run) run_guarded(work->run);
        require_healthy();
        work->end();
    }
}

// A loop that polls must end, but a single look must not pass for a wait.
void poll(const std::shared_ptr<Work> &work) {
    if (!work || work->done) return;
    require(std::exchange(work->polled, true), CUDA_ERROR_NOT_READY);
    finish({work});
}

CUstream_st &awaitable(CUstream handle) {
    CUstream_st &stream = resolve(handle);
    forbid_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&](auto &other) { return &other == &stream; });
    forbid_during_strict_capture();
    return stream;
}

const std::shared_ptr<Work> &awaitable(CUevent event) {
    require(event, CUDA_ERROR_INVALID_HANDLE);
    forbid_captures(CUDA_ERROR_CAPTURED_EVENT, [&](auto &stream) { return &stream == event->captured_by; });
    forbid_during_strict_capture();
    return event->work;
}

void synchronize_context() {
    forbid_captures_on(*current_gpu());
    synchronize_gpu(*current_gpu());
}

CUstream create_stream(unsigned flags) { return new_stream(*current_gpu(), !(flags & CU_STREAM_NON_BLOCKING)); }

CUevent create_event(unsigned flags) { return new CUevent_st{*current_gpu(), !(flags & CU_EVENT_DISABLE_TIMING)}; }

void record(CUevent event, CUstream handle) {
    CUstream_st &stream = resolve(handle);
    require(event && event->gpu == stream.gpu, CUDA_ERROR_INVALID_HANDLE);
    event->work = append(stream, nullptr);
    event->captured_by = stream.capture ? &stream : nullptr;
}

void wait_for_event(CUstream handle, CUevent event) {
    CUstream_st &stream = resolve(handle);
    // A real capture would spread to the waiting stream. That is not emulated.
    require(!event->captured_by || event->captured_by == &stream, CUDA_ERROR_NOT_SUPPORTED);
    if (event->work)
        forbid_captures(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, [&](auto &other) { return &other == &stream; });
    append(stream, nullptr, event->work);
}

// The runtime's capture statuses have the driver's numbers.
CUstreamCaptureStatus capture_status(CUstream handle) {
    const CUstream_st &stream = resolve(handle);
    if (stream.capture)
        return stream.capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    for (const CUstream_st &other : streams)
        require(!other.capture || !take_turns(stream, other), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    return CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace

int gpu_of(CUstream stream) { return resolve(stream).gpu; }

void enqueue(CUstream stream, Body work) { append(resolve(stream), std::move(work)); }

void synchronize_stream(CUstream handle) {
    CUstream_st &stream = awaitable(handle);
    finish({&stream == legacy_streams[stream.gpu] ? append(stream, nullptr) : stream.last});
}

void synchronize_gpu(int gpu) { finish({all_work(gpu)}); }

void forbid_during_strict_capture() {
    if (thread_capture_mode == cudaStreamCaptureModeRelaxed) return;
    forbid_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [](const CUstream_st &stream) {
        int mode = stream.capture->mode;
        if (stream.capture->thread == std::this_thread::get_id()) return mode != cudaStreamCaptureModeRelaxed;
        return mode == cudaStreamCaptureModeGlobal && thread_capture_mode == cudaStreamCaptureModeGlobal;
    });
}

// ---- The driver's API

EXPORT CUresult cuCtxSynchronize() { return driver_call(__func__, Needs::context, synchronize_context); }

EXPORT CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
    return driver_call(__func__, Needs::healthy, [&] {
        require(event && event->gpu == gpu_of(context), CUDA_ERROR_INVALID_HANDLE);
        forbid_captures_on(event->gpu);
        event->work = all_work(event->gpu), event->captured_by = nullptr;
    });
}

EXPORT CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    return driver_call(__func__, Needs::context, [&] { *stream = create_stream(flags); });
}

EXPORT CUresult cuStreamDestroy(CUstream stream) {
    return driver_call(__func__, Needs::initialised, [&] { resolve(stream).destroyed = true; });
}

EXPORT CUresult cuStreamSynchronize(CUstream stream) {
    return driver_call(__func__, Needs::healthy, [&] { synchronize_stream(stream); });
}

EXPORT CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    return driver_call(__func__, Needs::healthy, [&] { wait_for_event(stream, event); });
}

EXPORT CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return driver_call(__func__, Needs::healthy, [&] { *status = capture_status(stream); });
}

EXPORT CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    return driver_call(__func__, Needs::initialised,
                       [&] { *mode = CUstreamCaptureMode(std::exchange(thread_capture_mode, *mode)); });
}

EXPORT CUresult cuEventCreate(CUevent *event, unsigned flags) {
    return driver_call(__func__, Needs::context, [&] { *event = create_event(flags); });
}

EXPORT CUresult cuEventDestroy(CUevent event) {
    return driver_call(__func__, Needs::initialised, [&] { delete event; });
}

EXPORT CUresult cuEventRecord(CUevent event, CUstream stream) {
    return driver_call(__func__, Needs::healthy, [&] { record(event, stream); });
}

EXPORT CUresult cuEventQuery(CUevent event) {
    return driver_call(__func__, Needs::healthy, [&] { poll(awaitable(event)); });
}

EXPORT CUresult cuEventSynchronize(CUevent event) {
    return driver_call(__func__, Needs::healthy, [&] { finish({awaitable(event)}); });
}

// ---- The runtime's API

EXPORT cudaError_t cudaDeviceSynchronize() { return runtime_call(__func__, Needs::context, synchronize_context); }

EXPORT cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, 0); }

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int) {
    return cudaStreamCreateWithFlags(stream, flags);
}

EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return runtime_call("cudaStreamCreate", Needs::context, [&] { *stream = create_stream(flags); });
}

EXPORT cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return runtime_call(__func__, Needs::initialised, [&] { resolve(stream).destroyed = true; });
}

EXPORT cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned *flags) {
    return runtime_call(__func__, Needs::context,
                        [&] { *flags = resolve(stream).blocking ? 0 : cudaStreamNonBlocking; });
}

EXPORT cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return runtime_call(__func__, Needs::context, [&] { poll(awaitable(stream).last); });
}

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return runtime_call(__func__, Needs::context, [&] { synchronize_stream(stream); });
}

EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    return runtime_call(__func__, Needs::context, [&] { wait_for_event(stream, event); });
}

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    return runtime_call("cudaEventCreate", Needs::context, [&] { *event = create_event(flags); });
}

EXPORT cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return runtime_call(__func__, Needs::initialised, [&] { delete event; });
}

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return runtime_call(__func__, Needs::context, [&] { record(event, stream); });
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) {
    return runtime_call(__func__, Needs::healthy, [&] { poll(awaitable(event)); });
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return runtime_call(__func__, Needs::healthy, [&] { finish({awaitable(event)}); });
}

EXPORT cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    return runtime_call(__func__, Needs::healthy, [&] {
        require(start->timed && end->timed && start->work && end->work, CUDA_ERROR_INVALID_HANDLE);
        require(start->work->done && end->work->done, CUDA_ERROR_NOT_READY);
        *milliseconds = std::chrono::duration<float, std::milli>(end->work->finished - start->work->finished).count();
    });
}

EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
    return runtime_call(__func__, Needs::context, [&] {
        CUstream_st &stream = resolve(handle);
        require(&stream != legacy_streams[stream.gpu], CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        require(!stream.capture, CUDA_ERROR_ILLEGAL_STATE);
        stream.capture = CUstream_st::Capture{mode, std::this_thread::get_id()};
    });
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    return runtime_call(__func__, Needs::context, [&] { *status = cudaStreamCaptureStatus(capture_status(stream)); });
}

EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    return runtime_call(__func__, Needs::context, [&] {
        auto capture = std::exchange(resolve(stream).capture, std::nullopt);
        require(capture.has_value(), CUDA_ERROR_ILLEGAL_STATE);
        require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        *graph = new CUgraph_st(capture->graph);
    });
}

EXPORT cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
    return runtime_call(__func__, Needs::context, [&] { *executable = new CUgraphExec_st{*graph}; });
}

EXPORT cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                                 unsigned long long flags) {
    return cudaGraphInstantiate(executable, graph, flags);
}

EXPORT cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    return runtime_call(__func__, Needs::context, [&] {
        for (const Body &step : executable->steps) enqueue(stream, step);
    });
}

EXPORT cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
EXPORT cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return delete executable, cudaSuccess; }
