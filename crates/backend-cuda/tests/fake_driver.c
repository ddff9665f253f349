// Just enough of a driver to open a device. The test adds each other function as one that succeeds.
#include <string.h>

static __thread void *stack[8];
static __thread int depth;
static int retained;

int fake_retained(void) { return retained; }
int fake_depth(void) { return depth; }

int cuInit(unsigned flags) { return INIT_STATUS; }
int cuDriverGetVersion(int *version) { *version = 12000; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int capacity, int device) { strcpy(name, "Fake"); return 0; }
// Device 1 cannot share with other processes, and only it is an sm_9x.
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 125 && device == 1 ? 0 : which == 75 ? 8 + device : 8;
    return 0;
}
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 1ul << 33; return 0; }

int cuGetErrorName(int code, const char **name) {
    *name = code == 100 ? "CUDA_ERROR_NO_DEVICE" : code == 700 ? "CUDA_ERROR_ILLEGAL_ADDRESS" : 0;
    return !*name;
}

int cuDevicePrimaryCtxRetain(long *context, int device) { *context = 16 + device; retained++; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { retained--; return 0; }
int cuCtxGetCurrent(void **context) { *context = depth ? stack[depth - 1] : 0; return 0; }
int cuCtxSetCurrent(void *context) { depth += !depth; stack[depth - 1] = context; return 0; }
int cuCtxPushCurrent_v2(void *context) { stack[depth++] = context; return 0; }
int cuCtxPopCurrent_v2(void **context) { *context = stack[--depth]; return 0; }

// An event's handle is the status that a query returns, and a new stream's is the current context.
int cuEventQuery(long event) { return event; }
int cuStreamCreateWithPriority(void **stream, unsigned flags, int priority) { return cuCtxGetCurrent(stream); }

// A node's handle is its number, from 1. The edges are noted as digits: from, to, and 1 if programmatic.
static long nodes, edges[32];
static int edge_count, edges_read;
int fake_next_edge(void) { return edges_read < edge_count ? edges[edges_read++] : 0; }
int cuGraphCreate(long *graph, unsigned flags) { *graph = 1; nodes = 0; return 0; }
// A launch begins with its kernel. The template and each executable have a kernel for each node.
static long template[8], built[8][8], held[8][8], executables, launched;
static int outgrown, live;
int cuGraphAddKernelNode_v2(long *node, long graph, const long *after, size_t count, const long *launch) {
    *node = ++nodes;
    template[nodes] = launch ? *launch : 0;
    while (count--) edges[edge_count++] = *after++ * 100 + nodes * 10;
    return 0;
}
int cuGraphAddEventRecordNode(long *node, long graph, const long *after, size_t count, long event) {
    return cuGraphAddKernelNode_v2(node, graph, after, count, 0);
}
int cuGraphKernelNodeSetParams_v2(long node, const long *launch) { template[node] = *launch; return 0; }
int cuGraphInstantiateWithFlags(long *executable) {
    *executable = ++executables;
    memcpy(built[executables], template, sizeof template);
    memcpy(held[executables], template, sizeof template);
    live++;
    return 0;
}
// The tests give a kernel as many words of arguments as its handle says.
int cuGraphExecKernelNodeSetParams_v2(long executable, long node, const long *launch) {
    outgrown += *launch > built[executable][node];
    held[executable][node] = *launch;
    return 0;
}
int cuGraphLaunch(long executable) {
    launched = 0;
    for (long node = 1; node <= nodes; node++) launched = launched * 10 + held[executable][node];
    return 0;
}
int cuGraphExecDestroy(long executable) { live--; return 0; }
int fake_launched(void) { return launched; }
int fake_outgrown(void) { return outgrown; }
int fake_executables(void) { return live; }
#ifndef LACKS_cuFuncGetParamInfo
int cuFuncGetParamInfo(long kernel, size_t index, size_t *offset, size_t *size) {
    *offset = 8 * index;
    *size = 8;
    return index >= kernel;
}
#endif
#ifndef LACKS_cuGraphAddDependencies_v2
int cuGraphAddDependencies_v2(long graph, const long *from, const long *to, const char *data, size_t count) {
    edges[edge_count++] = *from * 100 + *to * 10 + !memcmp(data, "\1\0\1\0\0\0\0", 8);
    return count != 1;
}
#endif

// The linker gives back its input.
static char linked[4096];
int cuLinkAddData_v2(long linker, int kind, const char *text, size_t bytes) { memcpy(linked, text, bytes); return 0; }
int cuLinkComplete(long linker, char **image, size_t *bytes) { *image = linked; *bytes = strlen(linked); return 0; }

int cuModuleLoadDataEx(long *module) { static long count; *module = ++count; return 0; }
int cuFuncGetAttribute(int *value) { *value = 0; return 0; }

// Pools are claimed and then refused.
int cuMemPoolCreate(void **pool, const void *properties) { return 801; }
int cuMemAlloc_v2(size_t *memory, size_t bytes) { *memory = bytes; return 0; }
