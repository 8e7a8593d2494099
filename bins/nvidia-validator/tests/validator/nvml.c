/* Stands in for libnvidia-ml.so.1. GPUS and MIG_GPUS say what it finds.
   The last GPU has the compute MODE, the PROCESSES and the USED_MIB, of 16384. The others are idle. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, TIMEOUT = 10 };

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

int nvmlDeviceGetHandleByUUID(const char *uuid, size_t *device) {
    char kind[4];
    unsigned index;
    if (sscanf(uuid, "%3s-a0a1a2a3-a4a5-a6a7-a8a9-aaabacadae%2x", kind, &index) != 2) return NOT_FOUND;
    *device = index + 1;
    return strcmp(kind, *device <= number("MIG_GPUS", 0) ? "MIG" : "GPU") ? NOT_FOUND : SUCCESS;
}

static unsigned of_last(size_t device, const char *name) { return device == number("GPUS", 1) ? number(name, 0) : 0; }

int nvmlDeviceGetComputeMode(size_t device, unsigned *mode) {
    *mode = of_last(device, "MODE");
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(size_t device, unsigned *count, void *processes) {
    *count = of_last(device, "PROCESSES");
    return *count ? INSUFFICIENT_SIZE : SUCCESS;
}

struct memory { unsigned version; unsigned long long total, reserved, free, used; };

int nvmlDeviceGetMemoryInfo_v2(size_t device, struct memory *memory) {
    memory->total = 16384ull << 20;
    memory->used = (unsigned long long)of_last(device, "USED_MIB") << 20;
    memory->free = memory->total - memory->used;
    return SUCCESS;
}

/* The first GPU sends the XID in the file /xid, which then goes. Its recovery action is in /action, if it has one. */
static int from_file(const char *path, unsigned *value) {
    FILE *file = fopen(path, "r");
    int found = file && fscanf(file, "%u", value) == 1;
    if (file) fclose(file);
    return found;
}

int nvmlDeviceGetUUID(size_t device, char *uuid, unsigned length) { return snprintf(uuid, length, "GPU-%zu", device) < 0; }

int nvmlDeviceGetIndex(size_t device, unsigned *index) { return *index = device - 1, SUCCESS; }

int nvmlEventSetCreate(size_t *set) { return *set = 1, SUCCESS; }

int nvmlEventSetFree(size_t set) { return SUCCESS; }

int nvmlDeviceGetSupportedEventTypes(size_t device, unsigned long long *types) { return *types = 8, SUCCESS; }

int nvmlDeviceRegisterEvents(size_t device, unsigned long long types, size_t set) { return SUCCESS; }

struct event { size_t device; unsigned long long type, data; unsigned instance[2]; };

int nvmlEventSetWait_v2(size_t set, struct event *event, unsigned milliseconds) {
    unsigned xid;
    if (!from_file("/xid", &xid)) return usleep(20000), TIMEOUT;
    *event = (struct event){1, 8, xid};
    return unlink("/xid");
}

struct field { unsigned id, scope; long long times[2]; unsigned type, result; unsigned value[2]; };

int nvmlDeviceGetFieldValues(size_t device, int count, struct field *field) {
    field->type = 1;
    field->result = field->id == 230 && device == 1 && from_file("/action", field->value) ? SUCCESS : NOT_SUPPORTED;
    return SUCCESS;
}
