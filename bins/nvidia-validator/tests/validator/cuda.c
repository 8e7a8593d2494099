/* Stands in for libcuda.so.1, and computes the kernel on the CPU. It finds CUDA_GPUS devices, or else GPUS.
   The last one refuses a context with CONTEXT_ERROR, and computes one value wrongly if WRONG is set.
   With HANG, a context never comes. With CUDA_ERROR it does not start. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NO_DEVICE = 100, INVALID_PTX = 218, NOT_FOUND = 500 };

static size_t current;

static unsigned number(const char *name, unsigned otherwise) {
    const char *text = getenv(name);
    return text ? (unsigned)atoi(text) : otherwise;
}

static unsigned devices(void) { return number("CUDA_GPUS", number("GPUS", 1)); }

int cuInit(unsigned flags) { return number("CUDA_ERROR", devices() ? SUCCESS : NO_DEVICE); }
int cuDeviceGetCount(int *count) { *count = devices(); return SUCCESS; }
int cuDeviceGet(int *device, int index) { *device = index; return SUCCESS; }
int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
    for (int i = 0; i < 15; i++) uuid[i] = 0xa0 + i;
    uuid[15] = device;
    return SUCCESS;
}
int cuGetErrorName(int error, const char **name) { *name = "CUDA_ERROR_STAND_IN"; return SUCCESS; }
int cuGetErrorString(int error, const char **text) { *text = "it failed"; return SUCCESS; }

int cuDevicePrimaryCtxRetain(size_t *context, int device) {
    while (getenv("HANG")) pause();
    *context = device + 1;
    return *context == devices() ? number("CONTEXT_ERROR", SUCCESS) : SUCCESS;
}
int cuDevicePrimaryCtxRelease_v2(int device) { return SUCCESS; }
int cuCtxSetCurrent(size_t context) { current = context; return SUCCESS; }
int cuCtxSynchronize(void) { return SUCCESS; }

int cuModuleLoadData(const char **module, const char *ptx) {
    *module = ptx;
    return strstr(ptx, ".entry") ? SUCCESS : INVALID_PTX;
}
int cuModuleGetFunction(const char **function, const char *module, const char *name) {
    *function = strstr(module, name);
    return *function ? SUCCESS : NOT_FOUND;
}
int cuModuleUnload(const char *module) { return SUCCESS; }

int cuMemAlloc_v2(void **buffer, size_t size) { *buffer = malloc(size); return SUCCESS; }
int cuMemFree_v2(void *buffer) { free(buffer); return SUCCESS; }
int cuMemcpyHtoD_v2(void *to, const void *from, size_t size) { memcpy(to, from, size); return SUCCESS; }
int cuMemcpyDtoH_v2(void *to, const void *from, size_t size) { memcpy(to, from, size); return SUCCESS; }

#ifndef WITHOUT_LAUNCH
int cuLaunchKernel(const char *function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned shared, void *stream, void **arguments, void **extra) {
    uint32_t *values = *(uint32_t **)arguments[0], count = *(uint32_t *)arguments[1];
    for (uint32_t i = 0; i < count && i < blocks * threads; i++) values[i] = values[i] * 2654435761u + i;
    if (getenv("WRONG") && current == devices()) values[count - 1] ^= 1;
    return SUCCESS;
}
#endif
