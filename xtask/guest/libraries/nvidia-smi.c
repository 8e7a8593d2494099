/* Stands in for nvidia-smi: prints the driver's version and its GPUs, or with --query-gpu or -L one of them. */
#include <stdio.h>
#include <string.h>

#include "nvml.h"

#define NO_DEVICES 6

int main(int argc, char **argv)
{
	const char *option = argc > 1 ? argv[1] : "";
	char version[80];
	unsigned count = 0;
	void *device;
	int error = nvmlInit_v2() ?: nvmlSystemGetDriverVersion(version, sizeof(version)) ?: nvmlDeviceGetCount_v2(&count);

	/* As in driver 535. */
	if (strcmp(option, "--version") == 0)
		return 255;
	if (strcmp(option, "--help-query-gpu") == 0)
		return error;
	for (unsigned index = 0; index < count && !error; index++)
		error = nvmlDeviceGetHandleByIndex_v2(index, &device);
	if (error || count == 0) {
		printf("nvidia-smi found no GPU: NVML's result is %d\n", error);
		return error ?: NO_DEVICES;
	}
	if (strcmp(option, "--query-gpu=driver_version") == 0)
		return puts(version) < 0;
	if (strcmp(option, "-L") != 0)
		printf("Driver Version: %s\n", version);
	for (unsigned index = 0; index < count; index++)
		printf("GPU %u: Stand-in\n", index);
	return 0;
}
