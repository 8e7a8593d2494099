#include <stdio.h>

#define GPU_UUID "GPU-00000000-0000-0000-0000-000000000010"
#define XID_PARAMETER "/sys/module/nvidia/parameters/xid"

/* The part of NVML that the validator and the stand-in nvidia-smi call. */
enum nvml_result {
	NVML_SUCCESS = 0,
	NVML_UNINITIALIZED = 1,
	NVML_NOT_SUPPORTED = 3,
	NVML_DRIVER_NOT_LOADED = 9,
	NVML_TIMEOUT = 10,
	NVML_GPU_IS_LOST = 15,
	NVML_VERSION_MISMATCH = 18,
};

enum nvml_result nvmlInit_v2(void);
enum nvml_result nvmlShutdown(void);
enum nvml_result nvmlSystemGetDriverVersion(char *version, unsigned size);
enum nvml_result nvmlDeviceGetCount_v2(unsigned *count);
enum nvml_result nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device);
enum nvml_result nvmlDeviceGetMigMode(void *device, unsigned *current, unsigned *pending);

static inline unsigned number_in(const char *path)
{
	FILE *file = fopen(path, "re");
	unsigned number = 0;

	if (file && fscanf(file, "%u", &number) != 1)
		number = 0;
	if (file)
		fclose(file);
	return number;
}
