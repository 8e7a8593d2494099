/* Stands in for libnvidia-ml.so.1. GPUS and MIG_GPUS say what it finds. */
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3 };

static unsigned number(const char *name, unsigned otherwise) {
    const char *text = getenv(name);
    return text ? (unsigned)atoi(text) : otherwise;
}

int nvmlInit_v2(void) { return number("NVML_ERROR", SUCCESS); }

int nvmlShutdown(void) { return SUCCESS; }

int nvmlSystemGetDriverVersion(char *version, unsigned length) {
    strncpy(version, "580.1", length);
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = number("GPUS", 1);
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *device) {
    *device = index + 1;
    return SUCCESS;
}

int nvmlDeviceGetMigMode(size_t device, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return device <= number("MIG_GPUS", 0) ? SUCCESS : NOT_SUPPORTED;
}
