/* A stand-in for NVIDIA's driver. It is compiled against the real header, which fixes each
   function's name and types. Work is a host function, and runs only when its stream is awaited. */
#include <cuda.h>
#include <stdlib.h>

struct CUgraph_st { CUhostFn work; };
struct CUgraphExec_st { CUhostFn work; };
struct CUstream_st { CUhostFn queued; CUgraph capture; };

int held, launches; /* objects that are not freed yet; graphs launched */
static __thread int depth;
#define IN_CONTEXT if (!depth) return CUDA_ERROR_INVALID_CONTEXT
#define NEW(target) (held++, *target = calloc(1, sizeof **target), CUDA_SUCCESS)
#define FREE(object) { IN_CONTEXT; if (!object) return CUDA_ERROR_INVALID_VALUE; \
                       held--; free(object); return CUDA_SUCCESS; }

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = "it failed"; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = (CUcontext)&held;
    return CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) {
    if (context != (CUcontext)&held) return CUDA_ERROR_INVALID_CONTEXT;
    depth++;
    return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext *context) { IN_CONTEXT; depth--; return CUDA_SUCCESS; }

CUresult cuMemHostAlloc(void **memory, size_t size, unsigned flags) {
    IN_CONTEXT;
    if (flags != CU_MEMHOSTALLOC_DEVICEMAP) return CUDA_ERROR_INVALID_VALUE;
    held++, *memory = malloc(size);
    return CUDA_SUCCESS;
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *memory, unsigned flags) {
    *address = (CUdeviceptr)memory;
    return CUDA_SUCCESS;
}
CUresult cuMemFreeHost(void *memory) FREE(memory)

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT;
    return flags == CU_STREAM_NON_BLOCKING ? NEW(stream) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuStreamDestroy(CUstream stream) FREE(stream)
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn work, void *data) {
    IN_CONTEXT;
    *(stream->capture ? &stream->capture->work : &stream->queued) = work;
    return CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    if (stream->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->queued) stream->queued(NULL);
    stream->queued = NULL;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    if (mode != CU_STREAM_CAPTURE_MODE_THREAD_LOCAL) return CUDA_ERROR_INVALID_VALUE;
    return NEW(&stream->capture);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    *graph = stream->capture, stream->capture = NULL;
    return CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *made, CUgraph graph, unsigned long long flags) {
    NEW(made);
    (*made)->work = graph->work;
    return CUDA_SUCCESS;
}
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    launches++;
    return cuLaunchHostFunc(stream, graph->work, NULL);
}
CUresult cuGraphDestroy(CUgraph graph) FREE(graph)
CUresult cuGraphExecDestroy(CUgraphExec graph) FREE(graph)
