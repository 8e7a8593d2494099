/* Stands in for nvidia-smi: prints the driver's version and its GPUs, or with --query-gpu or -L one of them, or resets. */
#include <stdio.h>
#include <string.h>

#include "nvml.h"

#define NO_DEVICES 6

/* Two modules refer to the main one, and the device that this program has open counts twice. */
#define IDLE_REFERENCES 4

static int reset(void)
{
	FILE *control;

	if (number_in("/sys/module/nvidia/refcnt") > IDLE_REFERENCES || number_in("/sys/module/nvidia_uvm/refcnt") > 0) {
		puts("the GPU is in use by another client");
		return 255;
	}
	control = fopen("/dev/nvidiactl", "we");
	if (control && fputs("reset", control) >= 0 && fclose(control) == 0)
		return 0;
	perror("/dev/nvidiactl");
	return 1;
}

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
	if (strcmp(option, "--query-gpu=uuid,persistence_mode") == 0)
		return puts(GPU_UUID ", Disabled") < 0;
	if (strcmp(option, "--gpu-reset") == 0)
		return reset();
	if (strcmp(option, "-L") != 0)
		printf("Driver Version: %s\n", version);
	for (unsigned index = 0; index < count; index++)
		printf("GPU %u: Stand-in\n", index);
	return 0;
}
