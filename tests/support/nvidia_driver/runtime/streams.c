/* Streams, events and the capture of graphs. All work is done as soon as it is queued.
 *
 * PyTorch takes a block from a graph's private pool if its stream has that graph's capture id,
 * so which streams are in a capture is all that is modelled. */
#include <time.h>

#include "runtime.h"

/* Never freed, since streams and events point to it after its end. Its address is its id and its graph. */
typedef struct { int is_active; } Capture;

struct CUstream_st {
    int priority;
    Capture *capture;
};

struct CUevent_st {
    double recorded_ms;
    Capture *capture;
};

static int is_default(cudaStream_t stream) { return !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread; }

static Capture *active_capture(cudaStream_t stream) {
    if (is_default(stream) || !stream->capture) return NULL;
    return stream->capture->is_active ? stream->capture : NULL;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    *stream = calloc(1, sizeof **stream);
    (*stream)->priority = priority;
    return note_error(enter_context());
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return cudaStreamCreateWithPriority(stream, flags, 0); }
cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    free(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    *priority = is_default(stream) ? 0 : stream->priority;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return note_error(active_capture(stream) ? cudaErrorStreamCaptureUnsupported : cudaSuccess);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

/* A stream that waits for a captured event joins the capture. */
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    if (!is_default(stream) && event->capture && event->capture->is_active) stream->capture = event->capture;
    return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
    function(argument);
    return cudaSuccess;
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void *argument, unsigned flags) {
    callback(stream, cudaSuccess, argument);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    return note_error(enter_context());
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->recorded_ms = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    event->capture = active_capture(stream);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cudaEventRecordWithFlags(event, stream, 0); }

cudaError_t cudaEventElapsedTime(float *elapsed_ms, cudaEvent_t start, cudaEvent_t end) {
    *elapsed_ms = end->recorded_ms - start->recorded_ms;
    return cudaSuccess;
}

SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventSynchronize)

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    if (is_default(stream)) return note_error(cudaErrorStreamCaptureUnsupported);
    if (active_capture(stream)) return note_error(cudaErrorIllegalState);
    stream->capture = malloc(sizeof *stream->capture);
    stream->capture->is_active = 1;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    Capture *capture = active_capture(stream);
    if (!capture) return note_error(cudaErrorIllegalState);
    capture->is_active = 0;
    *graph = (cudaGraph_t)capture;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = active_capture(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *node_count) {
    Capture *capture = active_capture(stream);
    if (id) *id = (uintptr_t)capture;
    if (graph) *graph = (cudaGraph_t)capture;
    if (node_count) *node_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

/* PyTorch warns of a graph that has no node. */
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *node_count) {
    if (nodes && *node_count) nodes[0] = new_handle();
    *node_count = 1;
    return cudaSuccess;
}

CREATES_HANDLE(cudaGraphInstantiateWithFlags)
CREATES_HANDLE(cudaUserObjectCreate)
SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)
SUCCEEDS(cudaGraphLaunch)
SUCCEEDS(cudaGraphRetainUserObject)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaUserObjectRelease)
