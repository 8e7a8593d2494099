/* Stands in for libcuda. It cannot run PTX: it knows the validator's one kernel by name, and computes it on the CPU. */
#include <stdint.h>
#include <stdlib.h>

#include "module.h"

enum result {
	SUCCESS = 0,
	OUT_OF_MEMORY = 2,
	NO_DEVICE = 100,
	INVALID_DEVICE = 101,
	INVALID_CONTEXT = 201,
	INVALID_PTX = 218,
	NOT_FOUND = 500,
	DRIVER_MISMATCH = 803,
	UNKNOWN = 999,
};

static struct module module;
static void *current_context;

static enum result in_context(void)
{
	return current_context ? SUCCESS : INVALID_CONTEXT;
}

static void scramble(uint32_t *values, uint32_t count, uint32_t thread)
{
	if (thread < count)
		values[thread] = values[thread] * 2654435761u + thread;
}

enum result cuInit(unsigned flags)
{
	(void)flags;
	if (connect_module(&module) == OTHER_VERSION)
		return DRIVER_MISMATCH;
	if (module.gpus == 0)
		return NO_DEVICE;
	return can_open("/dev/nvidia-uvm") ? SUCCESS : UNKNOWN;
}

enum result cuDeviceGetCount(int *count)
{
	*count = (int)module.gpus;
	return SUCCESS;
}

enum result cuDeviceGet(int *device, int index)
{
	*device = index;
	return can_open_gpu(&module, (unsigned)index) ? SUCCESS : INVALID_DEVICE;
}

enum result cuDevicePrimaryCtxRetain(void **context, int device)
{
	*context = &module;
	return can_open_gpu(&module, (unsigned)device) ? SUCCESS : INVALID_DEVICE;
}

enum result cuDevicePrimaryCtxRelease_v2(int device)
{
	(void)device;
	current_context = NULL;
	return SUCCESS;
}

enum result cuCtxSetCurrent(void *context)
{
	current_context = context;
	return SUCCESS;
}

enum result cuCtxSynchronize(void)
{
	return in_context();
}

enum result cuModuleLoadData(void **code, const char *ptx)
{
	*code = &module;
	return strstr(ptx, ".entry scramble") ? in_context() : INVALID_PTX;
}

enum result cuModuleUnload(void *code)
{
	(void)code;
	return in_context();
}

enum result cuModuleGetFunction(void **function, void *code, const char *name)
{
	*function = code;
	return strcmp(name, "scramble") == 0 ? SUCCESS : NOT_FOUND;
}

enum result cuMemAlloc_v2(void **memory, size_t size)
{
	*memory = malloc(size);
	return *memory ? in_context() : OUT_OF_MEMORY;
}

enum result cuMemFree_v2(void *memory)
{
	free(memory);
	return in_context();
}

enum result cuMemcpyHtoD_v2(void *to, const void *from, size_t size)
{
	memcpy(to, from, size);
	return in_context();
}

enum result cuMemcpyDtoH_v2(void *to, const void *from, size_t size)
{
	memcpy(to, from, size);
	return in_context();
}

enum result cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
			   unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **arguments,
			   void **extra)
{
	(void)function, (void)grid_y, (void)grid_z, (void)block_y, (void)block_z;
	(void)shared_bytes, (void)stream, (void)extra;
	for (uint32_t thread = 0; thread < grid_x * block_x; thread++)
		scramble(*(uint32_t **)arguments[0], *(uint32_t *)arguments[1], thread);
	return in_context();
}

enum result cuGetErrorName(enum result result, const char **name)
{
	static char text[32];

	snprintf(text, sizeof(text), "stand-in error %d", result);
	*name = text;
	return SUCCESS;
}

enum result cuGetErrorString(enum result result, const char **description)
{
	return cuGetErrorName(result, description);
}
