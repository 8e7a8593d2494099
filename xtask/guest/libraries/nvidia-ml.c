/* Stands in for libnvidia-ml. */
#include <stdint.h>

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
