/* How the stand-in libraries ask the loaded stand-in module. They need its device nodes, as the real ones do. */
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

struct module {
	/* Open for as long as the library is in use, which pins the module. */
	FILE *control;
	char version[32];
	unsigned gpus;
};

enum connection { CONNECTED, NOT_LOADED, OTHER_VERSION };

static void disconnect_module(struct module *module)
{
	if (module->control)
		fclose(module->control);
	*module = (struct module){ 0 };
}

static enum connection connect_module(struct module *module)
{
	enum connection outcome = CONNECTED;

	disconnect_module(module);
	module->control = fopen("/dev/nvidiactl", "re");
	if (!module->control || fscanf(module->control, "%31s %u", module->version, &module->gpus) != 2)
		outcome = NOT_LOADED;
	else if (strcmp(module->version, DRIVER_VERSION) != 0)
		outcome = OTHER_VERSION;
	if (outcome != CONNECTED)
		disconnect_module(module);
	return outcome;
}

static bool can_open(const char *path)
{
	FILE *device = fopen(path, "re");

	return device && fclose(device) == 0;
}

static bool can_open_gpu(const struct module *module, unsigned index)
{
	char path[32];

	snprintf(path, sizeof(path), "/dev/nvidia%u", index);
	return index < module->gpus && can_open(path);
}
