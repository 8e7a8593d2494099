/* SPDX-License-Identifier: Apache-2.0 OR GPL-2.0 */
/*
 * What the stand-in modules share. Like the real ones, each is pinned while its device is open, and none creates
 * a node in /dev. Calling a function of another makes the kernel record who needs whom.
 */
#include <linux/fs.h>
#include <linux/module.h>

#define NVIDIA_MAJOR 195
#define MODESET_MINOR 254
#define CONTROL_MINOR 255

int nvidia_stand_in(void);
int nvidia_modeset_stand_in(void);

#define STAND_IN(start, stop)           \
	module_init(start);             \
	module_exit(stop);              \
	MODULE_VERSION(DRIVER_VERSION); \
	MODULE_LICENSE("GPL")
