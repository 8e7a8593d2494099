/* Stands in for libnvidia-ml. */
#include <stdint.h>
#include <unistd.h>

#include "module.h"
#include "nvml.h"

static struct module module;

enum nvml_result nvmlInit_v2(void)
{
	static const enum nvml_result results[] = {
		[CONNECTED] = NVML_SUCCESS,
		[NOT_LOADED] = NVML_DRIVER_NOT_LOADED,
		[OTHER_VERSION] = NVML_VERSION_MISMATCH,
	};

	return results[connect_module(&module)];
}

enum nvml_result nvmlShutdown(void)
{
	disconnect_module(&module);
	return NVML_SUCCESS;
}

enum nvml_result nvmlSystemGetDriverVersion(char *version, unsigned size)
{
	snprintf(version, size, "%s", module.version);
	return module.control ? NVML_SUCCESS : NVML_UNINITIALIZED;
}

enum nvml_result nvmlDeviceGetCount_v2(unsigned *count)
{
	*count = module.gpus;
	return module.control ? NVML_SUCCESS : NVML_UNINITIALIZED;
}

enum nvml_result nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device)
{
	*device = (void *)(uintptr_t)(index + 1);
	return can_open_gpu(&module, index) ? NVML_SUCCESS : NVML_GPU_IS_LOST;
}

enum nvml_result nvmlDeviceGetMigMode(void *device, unsigned *current, unsigned *pending)
{
	(void)device, (void)current, (void)pending;
	return NVML_NOT_SUPPORTED;
}

enum nvml_result nvmlDeviceGetUUID(void *device, char *uuid, unsigned size)
{
	(void)device;
	snprintf(uuid, size, GPU_UUID);
	return NVML_SUCCESS;
}

enum nvml_result nvmlDeviceGetIndex(void *device, unsigned *index)
{
	*index = (uintptr_t)device - 1;
	return NVML_SUCCESS;
}

#define XID_EVENT 8

struct event {
	uintptr_t device;
	unsigned long long type, data;
};

/* As with the real one, an XID is told once, and only to those who listen when it is raised. */
static unsigned last_xid;

enum nvml_result nvmlEventSetCreate(void **set)
{
	last_xid = number_in(XID_PARAMETER);
	*set = &last_xid;
	return NVML_SUCCESS;
}

enum nvml_result nvmlEventSetFree(void *set)
{
	(void)set;
	return NVML_SUCCESS;
}

enum nvml_result nvmlDeviceGetSupportedEventTypes(void *device, unsigned long long *types)
{
	(void)device;
	*types = XID_EVENT;
	return NVML_SUCCESS;
}

enum nvml_result nvmlDeviceRegisterEvents(void *device, unsigned long long types, void *set)
{
	(void)device, (void)types, (void)set;
	return NVML_SUCCESS;
}

enum nvml_result nvmlEventSetWait_v2(void *set, struct event *event, unsigned milliseconds)
{
	(void)set;
	for (unsigned waited = 0; waited < milliseconds; waited += 100) {
		unsigned before = last_xid;

		last_xid = number_in(XID_PARAMETER);
		if (last_xid && last_xid != before) {
			*event = (struct event){ 1, XID_EVENT, last_xid };
			return NVML_SUCCESS;
		}
		usleep(100000);
	}
	return NVML_TIMEOUT;
}
